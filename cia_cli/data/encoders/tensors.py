"""A column of arrays, and whatever the user's own preprocessing makes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import load_reference, users_code
from cia_cli.core.records import Inputs
from cia_cli.data.encoders.pictures import opened
from cia_cli.data.guards import require_bytes
from cia_cli.data.table import Table, is_array, is_picture

_COLOUR_CHANNELS = (1, 3)
_REPEATS = 8


@dataclass
class Arrays:
    column: str
    standardise: bool
    """Whether rows of numbers are scaled, by the first table's means and deviations."""
    moments: tuple[Any, Any] | None = None

    def __call__(self, table: Table) -> torch.Tensor:
        values = table.array(self.column)
        if values.dtype == np.uint8 and values.ndim in (3, 4):
            pixels = torch.tensor(values if values.ndim == 4 else values[..., None])
            last = pixels.shape[3] in _COLOUR_CHANNELS
            return pixels.permute(0, 3, 1, 2).contiguous() if last else pixels
        if self.standardise and values.ndim == 2:
            if self.moments is None:
                ordered = np.sort(values, axis=0).astype(np.float64)
                self.moments = ordered.mean(axis=0), np.where((s := ordered.std(axis=0)), s, 1)
            if values.shape[1] == len(self.moments[0]):
                values = (values - self.moments[0]) / self.moments[1]
        return _as_input(torch.tensor(values), f"The column '{self.column}' of {table.where}")


@dataclass(frozen=True)
class Preprocessed:
    """The user's function gets a picture, a text or an array alone, and else a dict of the row."""

    reference: str
    columns: Sequence[str]
    alone: bool

    def __call__(self, table: Table) -> Inputs:
        function = load_reference(self.reference, "--preprocess")
        inputs: dict[str, torch.Tensor] = {}
        for row, record in enumerate(self._records(table)):
            with users_code(f"{self.reference} on record {row} of {table.where}"):
                result = _named(function(record))
                shapes = {name: tuple(tensor.shape) for name, tensor in result.items()}
                if row == 0:
                    first, size = shapes, sum(each.nbytes for each in result.values())
                    require_bytes(len(table) * size, "The preprocessed records")
                    inputs = {name: t.new_empty(len(table), *t.shape) for name, t in result.items()}
                if not shapes or shapes != first:
                    raise ValueError(f"it gave the keys and shapes {shapes} after {first}")
                for name, tensor in result.items():
                    inputs[name][row] = tensor.detach()
        inputs = {name: _as_input(t, f"What {self.reference} gives") for name, t in inputs.items()}
        for row, record in zip(range(_REPEATS), self._records(table), strict=False):
            again = _named(function(record))
            if not all(torch.equal(t[row], again[name].to(t)) for name, t in inputs.items()):
                raise InputError(
                    f"{self.reference} gives other results each time for one record.",
                    "Name the preprocessing that you evaluate with, which has no augmentation.",
                )
        return inputs

    def _records(self, table: Table) -> Iterator[Any]:
        first = table.column(self.columns[0])
        if not self.alone:
            columns = table.select(self.columns).arrow
            return (row for batch in columns.to_batches(1024) for row in batch.to_pylist())
        if is_picture(first.type):
            # As torchvision's ImageFolder gives them, but grey stays grey, as in its MNIST.
            pictures = opened(table, self.columns[0], shown=False)
            return (each if each.mode == "L" else each.convert("RGB") for _, each in pictures)
        if is_array(first.type):
            return (row.copy() for row in table.array(self.columns[0]))
        return (cell.as_py() for cell in first)


def _named(result: Any) -> dict[str, torch.Tensor]:
    """A tuple of plain numbers is one input. With an array in it, each part is an input."""
    if isinstance(result, tuple) and any(np.ndim(each) for each in result):
        result = {str(place): each for place, each in enumerate(result)}
    named = result if isinstance(result, Mapping) else {"": result}
    return {name: torch.as_tensor(value) for name, value in named.items()}


def _as_input(values: torch.Tensor, what: str) -> torch.Tensor:
    """Whole numbers are kept for an embedding."""
    if not values.is_floating_point() and values.dtype not in (torch.uint8, torch.bool):
        return values.long()
    values = values.float()
    if not values.isfinite().all():
        raise InputError(f"{what} holds NaN or an infinite value.", "Fill or drop those values.")
    return values
