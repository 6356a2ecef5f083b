"""The labels behind an update. The last bias's gradient is the mean output less the mean label."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import nn

from cia_cli.plugin import NotApplicableError, ReconstructionContext, Records


@torch.no_grad()
def likely_labels(context: ReconstructionContext, network: nn.Module, own: Records) -> torch.Tensor:
    """Classes are counted. Numbers and flags start as some of the attacker's, to be optimised."""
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
