"""Gradient inversion (Geiping et al., arXiv 2003.14053).

1. Estimate the labels from the change of the last bias.
2. Start from the mean record with a little noise, once for each record behind the update.
3. Move those guesses so that their gradient points along the update, and pictures stay smooth.

After many steps of training, the gradient is taken halfway along the update (Zhu et al., arXiv
2306.00127). A table's categories are relaxed to probabilities (Vero et al., arXiv 2210.01785).

Departures: the cosine is taken in a whitened metric. Steps are blurred at first, so that coarse
shapes settle before the detail. Smoothness counts in proportion to the mismatch that is left.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from cia_cli.plugin import NotApplicableError, ReconstructionContext, Records

from . import InversionOptions
from .matching import GradientMatch

_MOST_OWN, _NOISE = 256, 0.1
# In the inputs' standard deviations.
_STEP, _BETAS = 0.5, (0.8, 0.9)
_BLUR, _PACE = 2, 0.05


def attack(context: ReconstructionContext, options: InversionOptions) -> Tensor:
    if context.count > options.most_records:
        raise NotApplicableError(
            f"The update holds {context.count:,} records, which would take long to invert.",
            "Allow that with --set reconstruction.METHOD.most_records=N.",
        )
    halfway = 0 if context.steps == 1 else 0.5
    moved = {name: context.start[name] - halfway * d for name, d in context.change.items()}
    network = context.network(context.start | moved)
    for layer in network.modules():
        layer.train(isinstance(layer, nn.modules.batchnorm._BatchNorm))
    own = context.own_records[:_MOST_OWN].to(next(network.parameters()).device)
    labels = _likely_labels(context, network, own)
    match = GradientMatch(context, network, own, options.whiten)

    inputs = own.inputs
    axes = (0, *range(2, inputs.ndim)) if (is_picture := inputs.ndim == 4) else (0,)
    low, high, spread = inputs.amin(axes, True), inputs.amax(axes, True), float(inputs.std())
    noise = torch.randn(context.count, *inputs.shape[1:]).to(inputs.device)
    guesses = (inputs.mean(dim=0) + _NOISE * spread * noise).requires_grad_()
    unknown = [guesses, labels.requires_grad_()] if labels.is_floating_point() else [guesses]
    # Under momentum, and as the model learns, the records of early steps weigh more.
    weights = guesses.new_zeros(context.count)
    unknown += [weights.requires_grad_()] if context.steps > 1 else []
    optimiser = torch.optim.Adam(unknown, betas=_BETAS)
    for step in context.track(range(options.iterations), "Inverting", options.iterations):
        done = step / options.iterations
        guessed = replace(own, stored=guesses, labels=labels)
        cost = 1 - match.cosine(guessed, (_PACE * weights).exp())
        if is_picture:
            roughness = sum(guesses.diff(dim=axis).abs().mean() for axis in (2, 3)) / spread
            cost = cost + options.smoothness * cost.detach() * roughness
        optimiser.zero_grad()
        cost.backward(inputs=unknown)
        slope = guesses.grad
        assert slope is not None
        if is_picture:
            slope += _BLUR * (1 - done) * nn.functional.avg_pool2d(slope, 3, 1, 1)
        slope.nan_to_num_(0, 0, 0)
        optimiser.param_groups[0]["lr"] = _STEP * spread * (1 + math.cos(math.pi * done)) / 2
        optimiser.step()
        guesses.data.clamp_(low, high)
        for part in context.categories:
            guesses.data[:, part] /= guesses.data[:, part].sum(dim=1, keepdim=True).clamp_min(1)
    return guesses.detach().cpu()


@torch.no_grad()
def _likely_labels(context: ReconstructionContext, network: nn.Module, own: Records) -> Tensor:
    """Classes are counted: the last bias's gradient is the mean output less the mean label.

    Numbers and flags start as some of the attacker's, to be optimised.
    """
    if context.task.form.masks:
        raise NotApplicableError("Inversion cannot guess masks.", "Use --method malicious-server.")
    outputs = context.task.forward(network, own)
    classes, drawn = outputs.shape[1], own.labels[torch.arange(context.count) % len(own)]
    biases = [d for name, d in context.change.items() if d.shape == (classes,) and "bias" in name]
    if not context.task.form.one_class or not biases:
        return drawn
    if context.count == 1:
        return biases[-1].argmin()[None].to(drawn)
    # Column c: the mean gradient of a record of class c. For a class that it lacks, of any record.
    chances, is_class = outputs.softmax(dim=1), nn.functional.one_hot(own.labels, classes).float()
    usual = (chances.T @ is_class + chances.mean(dim=0)[:, None]) / (is_class.sum(dim=0) + 1)
    system = np.vstack([(usual.cpu() - torch.eye(classes)).numpy(), np.ones(classes)])
    shares = nnls(system, np.append(biases[-1].numpy() / context.reach, 1))[0]
    ends = np.round(np.cumsum(shares / shares.sum()) * context.count)
    return torch.from_numpy(np.searchsorted(ends, np.arange(context.count), "right")).to(drawn)
