"""A malicious server (Fowl et al., Robbing the Fed, arXiv 2110.13057).

1. Put a dense layer in front of the model. Every row takes the same measurement of a record, and
   the biases are that measurement's quantiles. So row i sees the records above the i-th quantile.
2. The changes of rows i and i + 1 differ by the records between two quantiles. Where that is one
   record, x = (dW_i - dW_i+1) / (db_i - db_i+1). A sum over clients keeps this.

Departure: the measurement is the first principal component of the attacker's own records. Along
that the bins are widest, so that local training moves them least.
"""

from dataclasses import replace

import torch

from cia_cli.plugin import Imprint, NotApplicableError, ReconstructionContext

from . import ImprintOptions

_MOST_OWN, _FEWEST_OWN, _PROBED = 2000, 10, 64
_MOST_ENTRIES = 2**28
# How far the layer shifts an input, in the inputs' standard deviations.
_SHIFT = 0.1
# A record's change of a row, over the row. In many steps, more would move the bins and less be
# rounded away. In one step nothing moves, and the layer may drown the rest of the update.
_CHANGE_IN_ONE_STEP, _CHANGE_IN_MANY = 1e9, 4e-3
_ROUNDINGS = 8


def tamper(context: ReconstructionContext, options: ImprintOptions) -> Imprint:
    own = context.own_records[:_MOST_OWN].inputs.flatten(1)
    if len(own) < _FEWEST_OWN or options.bins * own.shape[1] > _MOST_ENTRIES:
        raise NotApplicableError(
            f"The server has {len(own)} records of its own, of {own.shape[1]:,} numbers each.",
            f"It needs {_FEWEST_OWN}, and bins times numbers must stay under {_MOST_ENTRIES:,}.",
        )
    direction = torch.pca_lowrank(own, 1, niter=4)[2][:, 0]
    measured = own @ direction
    edges = measured.quantile(torch.arange(options.bins) / options.bins)
    edges[0] -= measured.std()
    # The product of the two sets the shift, and their ratio how much a record changes a row.
    product = _SHIFT * own.std() / measured.std()
    pull = context.reach * _pull(context) / (context.count * options.bins)
    share = _CHANGE_IN_ONE_STEP if context.steps == 1 else _CHANGE_IN_MANY
    scale = (product * pull * own.norm(dim=1).mean() / share).sqrt()
    rows = (scale * direction).repeat(options.bins, 1)
    return Imprint(rows, -scale * edges, float(product / scale))


def read(context: ReconstructionContext, options: ImprintOptions) -> torch.Tensor:
    weights, biases = (context.change[f"imprint.{name}"].double() for name in ("weight", "bias"))
    start = context.start["imprint.bias"].double()
    # Weight decay is the same in every row, but not in every bias. Most bins hold only that.
    decay = (biases.diff() / start.diff()).nanmedian().nan_to_num()
    weights, plain = weights - decay * context.start["imprint.weight"], biases - decay * start
    sums, totals = (-each.diff(dim=0, append=0 * each[:1]) for each in (weights, plain))
    rounding = _ROUNDINGS * torch.finfo(torch.float32).eps * (start.abs() + biases.abs())
    # Training moves the bins a little, so that a record may be in two.
    filled = (totals.abs() > rounding).nonzero()[:, 0]
    filled = filled[sums[filled].norm(dim=1).argsort(descending=True)[: 2 * context.count]]
    shape = context.own_records.stored.shape[1:]
    return (sums[filled] / totals[filled, None]).view(-1, *shape)


def _pull(context: ReconstructionContext) -> float:
    """The usual slope of a record's loss along a shift of all its inputs."""
    network, batch = context.network(context.start), context.own_records[:_PROBED]
    batch = batch.to(next(network.parameters()).device)
    shifts = torch.zeros(len(batch), *[1] * (batch.stored.ndim - 1), device=batch.labels.device)
    shifted = replace(batch, stored=batch.inputs + shifts.requires_grad_())
    losses = context.task.losses(context.task.forward(network, shifted), batch.labels)
    return float(torch.autograd.grad(losses.sum(), shifts)[0].abs().mean().clamp_min(1e-12))
