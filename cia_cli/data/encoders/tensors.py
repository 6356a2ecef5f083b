"""A column of arrays, and whatever the user's own preprocessing makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import load_reference, users_code
from cia_cli.base.streamed import Streamed
from cia_cli.core.records import Inputs
from cia_cli.data.encoders.pictures import Encoded, pictures_in
from cia_cli.data.guards import is_held, require_bytes
from cia_cli.data.spool import cells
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
        records, function = self._records(table), _Function(self.reference, table.where)
        first = function.checked(0, records[0])
        for row, record in enumerate(records[:_REPEATS]):
            once, again = (function.checked(row, record) for _ in range(2))
            if not all(torch.equal(once[name], again[name]) for name in once):
                raise InputError(
                    f"{self.reference} gives other results each time for one record.",
                    "Name the preprocessing that you evaluate with, which has no augmentation.",
                )
        sizes = {name: len(table) * tensor.nbytes for name, tensor in first.items()}
        if any(is_picture(table.column(name).type) for name in self.columns):
            sizes = {name: size for name, size in sizes.items() if is_held(size)}
        require_bytes(sum(sizes.values()), "The preprocessed records")
        held = {name: first[name].new_empty(len(table), *first[name].shape) for name in sizes}
        for row, record in enumerate(records if held else ()):
            result = function(row, record)
            for name, values in held.items():
                values[row] = result[name]

        def values_of(name: str) -> torch.Tensor:
            if name in held:
                return function.as_input(held[name])
            makers = [partial(function.part, name, row, each) for row, each in enumerate(records)]
            return Streamed(makers, first[name][None])

        return {name: values_of(name) for name in first}

    def _records(self, table: Table) -> list[Callable[[], Any]]:
        first = table.column(self.columns[0])
        if not self.alone:
            return [row.read for row in cells(table.select(self.columns).arrow.to_struct_array())]
        if is_picture(first.type):
            return [partial(_picture, each) for each in pictures_in(table, self.columns[0])]
        if is_array(first.type):
            return [row.copy for row in table.array(self.columns[0])]
        return [cell.read for cell in cells(first)]


@dataclass
class _Function:
    """The user's preprocessing, which has to give every record the shapes of the first."""

    reference: str
    where: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __call__(self, row: int, record: Callable[[], Any]) -> dict[str, torch.Tensor]:
        code = self._code
        with users_code(f"{self.reference} on record {row} of {self.where}"):
            result = _named(code(record()))
            shapes = {name: tuple(tensor.shape) for name, tensor in result.items()}
            self.shapes = self.shapes or shapes
            if not shapes or shapes != self.shapes:
                raise ValueError(f"it gave the keys and shapes {shapes} after {self.shapes}")
        return {name: tensor.detach() for name, tensor in result.items()}

    def checked(self, row: int, record: Callable[[], Any]) -> dict[str, torch.Tensor]:
        return {name: self.as_input(tensor) for name, tensor in self(row, record).items()}

    def part(self, name: str, row: int, record: Callable[[], Any]) -> torch.Tensor:
        return self.as_input(self(row, record)[name])

    def as_input(self, values: torch.Tensor) -> torch.Tensor:
        return _as_input(values, f"What {self.reference} gives")

    @cached_property
    def _code(self) -> Any:
        return load_reference(self.reference, "--preprocess")

    def __reduce__(self) -> Any:
        # Another process cannot unpickle a function from a user's file, and imports it itself.
        return _Function, (self.reference, self.where, self.shapes)


def _picture(picture: Encoded) -> Any:
    """As torchvision's ImageFolder gives it, but grey stays grey, as in its MNIST."""
    image = picture.open(shown=False)
    return image if image.mode == "L" else image.convert("RGB")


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
    if not np.isfinite(values.cpu().numpy()).all():
        raise InputError(f"{what} holds NaN or an infinite value.", "Fill or drop those values.")
    return values
