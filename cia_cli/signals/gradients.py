"""The size of each record's loss gradient, and how closely it lines up with each update.

Records and updates are both taken in blocks, which bounds the memory.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader
from cia_cli.core.weights import Weights
from cia_cli.signals.backward import Pass, probe, trained_tensors
from cia_cli.signals.factors import suited_to
from cia_cli.signals.moments import TINY
from cia_cli.signals.outputs import batches, in_order
from cia_cli.signals.passes import KeptPass, Passes

Stacks = dict[str, Tensor]
"""For each tensor, updates x outputs x inputs."""

_MOST_STACKED = 2**28


def gradient_norms(network: nn.Module, records: Records, runtime: Runtime) -> Tensor:
    """Records x layers: the L2 norm of each record's loss gradient, weight and bias together."""
    norms, tensors = [], trained_tensors(network)
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(name.rpartition(".")[0], []).append(name)
    size = probe(network, tensors, records, runtime).batch_size(runtime.largest_batch)
    for rows, batch in batches(records, size, runtime):
        forward = Pass(network, tensors, batch)
        squares = torch.stack([_squares(forward, names) for names in layers.values()], dim=1)
        norms.append((rows, squares.cpu().double().sqrt() * forward.scales[:, None]))
    return in_order(norms)


def losses_and_norms(network: nn.Module, batch: Records) -> tuple[Tensor, Tensor]:
    """For each record of the `batch`, the `network`'s loss and the L2 norm of its gradient.

    The losses can still be differentiated.
    """
    forward = Pass(network, trained_tensors(network), batch)
    squares = _squares(forward, list(forward.tensors))
    losses = forward.task.losses(forward.outputs, batch.labels)
    return losses, squares.sqrt() * forward.scales.to(squares)


def _squares(forward: Pass, names: list[str]) -> Tensor:
    return torch.stack([forward.squared_norms(name) for name in names]).sum(dim=0)


def cosines(passes: Passes, records: Records, start: Weights, ends: Sequence[Loader]) -> Tensor:
    """Records x ends. The network has the weights `start`, and an update is that minus an end."""
    probed = probe(passes.network, trained_tensors(passes.network), records, passes.runtime)
    result = torch.zeros(len(records), len(ends))
    for columns, stacks, lengths in stacked(probed, start, ends, copies=1):
        for rows, forward in passes.over(records, probed):
            result[rows, columns] = (_over_lengths(forward, stacks) / lengths).cpu()
    return result


def stacked(
    probed: Pass, start: Weights, ends: Sequence[Loader], copies: int
) -> Iterator[tuple[slice, Stacks, Tensor]]:
    """As many updates at a time as leave room for so many `copies`, with their whole lengths."""
    shapes = {name: probed.shape(name) for name in probed.tensors}
    size = sum(shape.numel() for shape in shapes.values())
    width = max(_MOST_STACKED // max(copies * size, 1), 1)
    for first in range(0, len(ends) if shapes else 0, width):
        chunk, like = ends[first : first + width], probed.outputs
        stacks = {name: like.new_empty(len(chunk), *shape) for name, shape in shapes.items()}
        squares = like.new_zeros(len(chunk))
        for place, end in enumerate(load() for load in chunk):
            for name, stack in stacks.items():
                change = (start[name] - end[name]).to(like.device)
                stack[place] = probed.folding(name).matrix(change)
                squares[place] += change.square().sum()
        yield slice(first, first + width), stacks, squares.sqrt().clamp_min(TINY)
        stacks.clear()


def _over_lengths(forward: Pass | KeptPass, stacks: Stacks) -> Tensor:
    """The products, each over its gradient's length."""
    products, squares = [], []
    for name, stack in stacks.items():
        parts = (suited_to(each, len(stack)) for each in forward.gradients(name))
        pairs = [(part.products(stack), part.squared_norms()) for part in parts]
        products.append(torch.cat([pair[0] for pair in pairs]))
        squares.append(torch.cat([pair[1] for pair in pairs]))
    lengths = torch.stack(squares).sum(dim=0).sqrt().clamp_min(TINY)
    return torch.stack(products).sum(dim=0) / lengths[:, None]
