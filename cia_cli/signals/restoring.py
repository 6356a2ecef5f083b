"""Takes an update back towards a plain sum of gradients, after Adam or top-k has bent it."""

import torch

from cia_cli.signals.moments import TINY, AxisMap, on_both_axes
from cia_cli.signals.whitening import OwnMoments

_ADAM_FLOOR = 1e-4
# Of the largest entry. Without a cut, the smallest of many entries is far below this.
_LEAST_CUT = 1e-4
_LEADING_OUTPUTS, _LEADING_INPUTS, _FILLING_STEPS = 96, 192, 20


def without_adam(updates: torch.Tensor, own: OwnMoments) -> torch.Tensor:
    """Adam divides each entry by the size of its gradients, which the own records show."""
    # A table's rarest rows tell the most, and the own records say nothing of their size.
    if own.squares is None or own.outputs.is_diagonal:
        return updates
    return updates * (own.squares + _ADAM_FLOOR).sqrt()


def filled_in(updates: torch.Tensor, own: OwnMoments) -> torch.Tensor:
    """Predicts the entries that were cut for being small, from those that were sent.

    Updates that show no such cut come back as they are.
    """
    sent, sizes = updates != 0, updates.abs()
    cuts = sizes.where(sent, torch.inf).amin(dim=(1, 2), keepdim=True).nan_to_num(posinf=0)
    is_cut = (cuts > _LEAST_CUT * sizes.amax(dim=(1, 2), keepdim=True)).all()
    if not is_cut or sent.float().mean() > 0.9 or own.outputs.is_diagonal:
        return updates
    of_outputs, outputs = _leading(*own.outputs.principal_axes, _LEADING_OUTPUTS)
    of_inputs, inputs = _leading(*own.inputs.principal_axes, _LEADING_INPUTS)
    # Wiener's gain: the share of each leading direction that stands above the rest.
    total = updates.square().sum()
    rest = (total - on_both_axes(outputs, inputs, updates).square().sum()).clamp_min(TINY)
    expected = torch.outer(of_outputs / of_outputs.sum(), of_inputs / of_inputs.sum()) * total
    gains = (expected / (expected + rest / updates[0].numel())).nan_to_num()
    filled = ahead = updates
    for step in range(_FILLING_STEPS):
        leading = on_both_axes(outputs, inputs, ahead) * gains
        predicted = on_both_axes(outputs.transposed(), inputs.transposed(), leading)
        filled, before = updates.where(sent, predicted.clamp(-cuts, cuts)), filled
        ahead = filled + step / (step + 3) * (filled - before)
    return filled


def _leading(variances: torch.Tensor, axes: AxisMap, most: int) -> tuple[torch.Tensor, AxisMap]:
    top = variances.topk(min(most, len(variances)))
    picked = torch.nn.functional.one_hot(top.indices, len(variances)).to(variances)
    return top.values, AxisMap((axes.transposed()(picked).T,))
