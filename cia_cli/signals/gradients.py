"""The size of each record's loss gradient, and how closely it lines up with each update.

Records and updates are both taken in blocks, which bounds the memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from cia_cli.core.records import Records
from cia_cli.core.stream import Loader
from cia_cli.core.weights import Weights
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.batches import in_order
from cia_cli.signals.moments import TINY
from cia_cli.signals.passes import Batch, Passes
from cia_cli.signals.viewed import Viewed

Stacks = dict[str, Tensor]
"""For each tensor, updates x outputs x inputs."""

_MOST_STACKED, _MOST_WITH_ROOM = 2**28, 4


def gradient_norms(passes: Passes, records: Records) -> Tensor:
    """Records x layers: the L2 norm of each record's loss gradient, weight and bias together."""
    layers: dict[str, list[str]] = {}
    for name in passes.survey.matrices:
        layers.setdefault(name.rpartition(".")[0], []).append(name)

    def norms(batch: Batch) -> Tensor:
        squares = torch.stack([_squares(batch, names) for names in layers.values()], dim=1)
        return squares.cpu().double().sqrt() * batch.scales[:, None]

    return in_order(list(passes.over(Viewed.in_all(records), passes.survey.matrices, norms)))


def losses_and_norms(network: nn.Module, batch: Records) -> tuple[Tensor, Tensor]:
    """For each record of the `batch`, the `network`'s loss and the L2 norm of its gradient.

    The losses can still be differentiated.
    """
    forward = Pass(network, trained_tensors(network), batch)
    squares = forward.squared_norms()
    losses = forward.task.losses(forward.outputs, batch.labels)
    return losses, squares.sqrt() * forward.scales.to(squares)


def _squares(batch: Batch, names: list[str]) -> Tensor:
    each = (torch.cat([part.squared_norms() for part in batch.gradients(name)]) for name in names)
    return torch.stack(list(each)).sum(dim=0)


def cosines(
    passes: Passes, records: Records, start: Weights, ends: Sequence[Loader], rounded: bool = False
) -> Tensor:
    """Records x ends. The network has the weights `start`, and an update is that minus an end.

    With `rounded` the products are in bfloat16, which moves a cosine by about a thousandth of it.
    """
    result, pairs = torch.zeros(len(records), len(ends)), Viewed.in_all(records)
    like = passes.runtime.device, torch.bfloat16 if rounded else torch.float32
    # Each block of updates takes a pass over the records, and no cosine depends on the blocks.
    most = passes.runtime.fitting(torch.float32.itemsize, _MOST_WITH_ROOM * _MOST_STACKED)
    for columns, stacks, lengths in stacked(passes, passes.survey.matrices, start, ends, 1, most):
        stacks.update({name: stack.to(*like) for name, stack in stacks.items()})
        over_lengths = partial(_over_lengths, stacks)
        for rows, each in passes.over(pairs, stacks, over_lengths, rounded=rounded):
            result[rows, columns] = each / lengths
    return result


def stacked(
    passes: Passes,
    tensors: Iterable[str],
    start: Weights,
    ends: Sequence[Loader],
    copies: int,
    most: int | None = None,
) -> Iterator[tuple[slice, Stacks, Tensor]]:
    """As many updates at a time as leave room for so many `copies`, with their whole lengths.

    That room is for `most` numbers.
    """
    matrices = {name: passes.survey.matrices[name] for name in tensors}
    size = max(copies * sum(each.shape.numel() for each in matrices.values()), 1)
    # A metric is fitted on the first block, so by default its size does not follow the budget.
    width = max((most or _MOST_STACKED) // size, 1)
    for first in range(0, len(ends) if matrices else 0, width):
        chunk = ends[first : first + width]
        stacks = {name: torch.empty(len(chunk), *each.shape) for name, each in matrices.items()}
        squares = torch.zeros(len(chunk))
        for place, end in enumerate(load() for load in chunk):
            for name, stack in stacks.items():
                folding = matrices[name].folding
                change = torch.sub(*map(folding.matrix, (start[name], end[name])), out=stack[place])
                # Noise also reaches the entries that no gradient does.
                change = start[name] - end[name] if folding.window else change
                squares[place] += torch.linalg.vector_norm(change, dim=-1).square().sum()
        yield slice(first, first + width), stacks, squares.sqrt().clamp_min(TINY)
        stacks.clear()


def _over_lengths(stacks: Stacks, batch: Batch) -> Tensor:
    """The products, each over its gradient's length."""
    products, squares = [], []
    for name, stack in stacks.items():
        pairs = [(part.products(stack), part.squared_norms()) for part in batch.gradients(name)]
        products.append(torch.cat([pair[0] for pair in pairs]))
        squares.append(torch.cat([pair[1] for pair in pairs]))
    lengths = torch.stack(squares).sum(dim=0).sqrt().clamp_min(TINY)
    return (torch.stack(products).sum(dim=0) / lengths[:, None]).cpu()
