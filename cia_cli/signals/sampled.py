"""The filters for updates of which only a random share of the entries was sent.

Taking the others for zeros turns an update's strongest directions into noise in all directions. So
the covariance of the entries that were sent is inverted instead, and the others play no part.
"""

import torch
from torch import Tensor

from cia_cli.signals.moments import AxisMap, Covariance, on_both_axes
from cia_cli.signals.solving import solved
from cia_cli.signals.whitening import OwnMoments, is_cut

_MOST_SENT, _FEWEST_IN_A_ROW, _RIDGE = 0.3, 4, 0.01
# Each row's entries are solved for in groups, which bounds the time and the numbers in memory.
_LARGEST_GROUP, _MOST_NUMBERS = 256, 2**26
# The solution settles slowly, but further steps find no more members.
_STEPS = 10


def is_sampled(updates: Tensor, own: OwnMoments) -> bool:
    """Whether most entries are missing from the rows and columns that moved, large ones too."""
    sent = updates != 0
    rows, columns = sent.any(dim=2).sum(dim=1), sent.any(dim=1).sum(dim=1)
    is_sparse = _FEWEST_IN_A_ROW * rows.sum() < sent.sum() < _MOST_SENT * (rows * columns).sum()
    return bool(is_sparse) and not own.outputs.is_diagonal and not is_cut(updates)


def filters_of_sampled(updates: Tensor, own: OwnMoments) -> Tensor:
    """As `Metric.filters`."""
    (rows, outputs), (columns, inputs) = own.standardised
    scales = torch.outer(rows, columns)
    covariances = outputs.normalised(), inputs.normalised()
    return torch.stack([_filter(each * scales, *covariances) * scales for each in updates])


def _filter(update: Tensor, outputs: Covariance, inputs: Covariance) -> Tensor:
    """The x with `outputs` x `inputs` + ridge x = `update` where it was sent, and 0 elsewhere."""
    sent, maps = update != 0, (AxisMap(outputs.blocks), AxisMap(inputs.blocks))
    size = min(_LARGEST_GROUP, max(_MOST_NUMBERS // max(int(sent.sum()), 1), 1))
    widths = [len(block) for block in inputs.blocks]
    rows = [_Rows(*both, size) for both in zip(sent.split(widths, 1), inputs.blocks, strict=True)]

    def times(flat: Tensor) -> Tensor:
        return (on_both_axes(*maps, flat.view(sent.shape)) * sent).reshape(1, -1) + _RIDGE * flat

    def by_rows(flat: Tensor) -> Tensor:
        parts = zip(rows, flat.view(sent.shape).split(widths, 1), strict=True)
        return torch.cat([each.solved(part) for each, part in parts], dim=1).view(1, -1)

    return solved(times, update.reshape(1, -1), _STEPS, guess=by_rows).view(sent.shape)


class _Rows:
    """Solves for each row alone, as if the rows were independent. That guides the solution."""

    def __init__(self, sent: Tensor, inputs: Tensor, size: int) -> None:
        most = max(int(sent.sum(dim=1).max()), 1)
        groups = -(-most // size)
        size = -(-most // groups)
        order = sent.byte().argsort(dim=1, descending=True, stable=True)
        # A last group may reach past the row's end, where nothing was sent.
        spare = 0, groups * size - sent.shape[1]
        self._columns = torch.nn.functional.pad(order, spare).reshape(-1, size)
        self._sent = torch.nn.functional.pad(sent.gather(1, order), spare).reshape(-1, size)
        ridge, self._roots = _RIDGE * torch.eye(size, device=sent.device), []
        for columns, there in zip(self._columns.split(64), self._sent.split(64), strict=True):
            among = inputs[columns[:, :, None], columns[:, None]] * (
                there[..., None] & there[:, None]
            )
            self._roots.append(torch.linalg.cholesky_ex(among + ridge).L)

    def solved(self, wanted: Tensor) -> Tensor:
        columns = self._columns.view(len(wanted), -1)
        groups = (wanted.gather(1, columns).view_as(self._sent) * self._sent)[..., None]
        found = [
            torch.cholesky_solve(*both) for both in zip(groups.split(64), self._roots, strict=True)
        ]
        return torch.zeros_like(wanted).scatter_add_(1, columns, torch.cat(found).view_as(columns))
