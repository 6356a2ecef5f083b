"""What a pass over a few records shows of an architecture: its gradients' forms and memory."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import nn

from cia_cli.base.batching import OutOfMemoryError, Peak
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.models.checkpointing import checkpoint
from cia_cli.signals.backward import Pass, RecordAxes, trained_tensors
from cia_cli.signals.batches import MOST_ON_CPU, Footprint, at_full_length, widths_of
from cia_cli.signals.factors import Built, Factors, Lookups
from cia_cli.signals.tap import Folding

# In multiplications, for all the views of one record together.
_FOR_VIEWS = 2**27
_FEWEST_VIEWS, _MOST_VIEWS = 8, 200


@dataclass(frozen=True)
class Matrix:
    """One trained tensor, as its gradients have it."""

    shape: torch.Size
    """Outputs x inputs."""
    folding: Folding
    is_used: bool
    has_rule: bool
    is_table: bool
    rows: int
    """How many rows of inputs the longest record gives."""
    factors: float
    """The numbers in a record's factors, for each position of its text."""

    def kept(self, width: float) -> float:
        """The numbers in the smallest form of the gradient of a record of that `width`."""
        return min(self.factors * width, self.shape.numel())


@dataclass(frozen=True)
class Survey:
    matrices: dict[str, Matrix]
    footprint: Footprint
    axes: RecordAxes
    is_rounded: bool
    """Whether the passes are in 16 bits."""
    is_checkpointed: bool
    """Whether a record fits only if the activations are computed twice."""

    @classmethod
    def of(cls, network: nn.Module, records: Records, runtime: Runtime) -> "Survey":
        matrices, axes, rounded = dict[str, Matrix](), RecordAxes(), set[bool]()
        precision, tensors = partial(runtime.gradient_precision, network), trained_tensors(network)
        shortest = records[np.resize(widths_of(network, records).argsort(kind="stable"), 3)]
        records = at_full_length(network, records)
        width = int(widths_of(network, records).max())
        wide = sum(each.nbytes for each in network.parameters() if each.element_size() > 2)
        # Only a batch shows which tensors its records share. If this is too much, all go alone.
        limit = min(runtime.room_to_go_on, np.inf if runtime.accelerated else wide + MOST_ON_CPU)
        with suppress(MemoryError, torch.OutOfMemoryError), runtime.seeded(0), Peak(limit):
            Pass(network, tensors, shortest.to(runtime.device), precision, axes)

        def look(batch: Records) -> None:
            made = Pass(network, tensors, batch, precision, axes)
            rounded.add(made.is_rounded)
            matrices.update({name: _matrix(made, name, width) for name in tensors})

        measured = partial(Footprint.measured, look, network, records, runtime, wide)
        try:
            return cls(matrices, measured(), axes, any(rounded), is_checkpointed=False)
        except OutOfMemoryError:
            if not checkpoint(network):
                raise
        return cls(matrices, measured(), axes, any(rounded), is_checkpointed=True)

    @property
    def multiplications(self) -> int:
        """About how many one record takes in the trained layers, on its way forward."""
        dense = (each for each in self.matrices.values() if each.has_rule and not each.is_table)
        return max(sum(each.rows * each.shape.numel() for each in dense), 1)

    @property
    def affordable_views(self) -> int:
        """How many of each record are worth matching, where the training augments."""
        return min(max(_FOR_VIEWS // self.multiplications, _FEWEST_VIEWS), _MOST_VIEWS)

    def largest(self, share: float, among: Container[str] | None = None) -> dict[str, int]:
        """The entries of the tensors that hold that `share` of all, and of every embedding.

        What a tensor gives away grows with its size, and small ones are no cheaper to read.
        """
        used = {
            n: m for n, m in self.matrices.items() if m.is_used and (among is None or n in among)
        }
        sizes = {name: matrix.shape.numel() for name, matrix in used.items()}
        # Most of an embedding is out of any one record's reach, so it must not crowd out the rest.
        rest = sorted((n for n in sizes if not used[n].is_table), key=lambda name: -sizes[name])
        *before, total = accumulate((sizes[name] for name in rest), initial=0)
        kept = [name for name, held in zip(rest, before, strict=True) if held < share * total]
        return {name: size for name, size in sizes.items() if name in kept or name not in rest}


def _matrix(made: Pass, name: str, width: int) -> Matrix:
    shape, has_rule = made.shape(name), name in made.by_rule
    first = next(made.gradients(name)) if has_rule else None
    rows, numbers = shape[0], float(shape.numel())
    if first is not None and not isinstance(first, Built):
        rows = (first.inputs if isinstance(first, Factors) else first.values).shape[1]
        numbers = rows * (sum(shape) if isinstance(first, Factors) else shape[1] + 4) / width
    facts = name in made.used, has_rule, isinstance(first, Lookups)
    return Matrix(shape, made.folding(name), *facts, rows, numbers)
