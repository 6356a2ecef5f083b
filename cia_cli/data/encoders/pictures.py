"""A column of encoded pictures. If they are many, each is decoded whenever a batch needs it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub, loading
from cia_cli.base.streamed import Streamed, blocks, mapped
from cia_cli.data.guards import is_held
from cia_cli.data.images import as_shown
from cia_cli.data.spool import Cell, cells
from cia_cli.data.table import Table
from cia_cli.schema.profile import PictureTransform

_TRANSFORMING = "timm's transform", "Correct data.transform, or give a --preprocess."


@dataclass(frozen=True, slots=True)
class Encoded:
    """One picture of a table."""

    cell: Cell
    row: int
    where: str

    @property
    def name(self) -> str:
        content = self.cell.read()
        path = content.get("path") if isinstance(content, dict) else None
        return f"The picture {path or f'of record {self.row}'} in {self.where}"

    def open(self, shown: bool = True) -> Image.Image:
        """`shown` gives it as a viewer shows it."""
        content = self.cell.read()
        content = content["bytes"] if isinstance(content, dict) else content
        try:
            image: Image.Image = Image.open(io.BytesIO(content or b""))
            image.load()
            return as_shown(image) if shown else image
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{self.name} is missing, damaged or oversized.",
                "Replace it or drop that row. The file must hold each picture's bytes, not its "
                "path. If the column is not of pictures, drop the column.",
            ) from error


def pictures_in(table: Table, column: str) -> list[Encoded]:
    where = f"the column '{column}' of {table.where}"
    return [Encoded(cell, row, where) for row, cell in enumerate(cells(table.filled(column)))]


@dataclass
class Pictures:
    column: str
    side: int | None = None
    """Resize to this square."""
    grey: bool | None = None
    """Settled by the first table: whether all its pictures are."""
    fitted: Callable[[Image.Image], Image.Image] | None = None
    """Brings a picture to the model's size."""
    fractions: bool = False
    """Whether pixels are numbers from 0 to 1, and not bytes."""

    def __call__(self, table: Table) -> torch.Tensor:
        pictures = pictures_in(table, self.column)
        size = self._sized(pictures[0]).size
        makers = [partial(self._pixels, each, size) for each in pictures]
        pixels: torch.Tensor = Streamed(makers, makers[0]()[None])
        if is_held(pixels.nbytes * (4 if self.fractions else 1)):
            pixels = pixels[:]
        grey = self.grey is not False and all(map(_are_grey, blocks(pixels)))
        if self.grey is None:
            self.grey = grey
        if grey:
            pixels = mapped(pixels, lambda some: some[:, :1].clone())
        return mapped(pixels, lambda some: some / 255) if self.fractions else pixels

    def _pixels(self, picture: Encoded, size: tuple[int, int]) -> torch.Tensor:
        if (image := self._sized(picture)).size != size:
            raise InputError(
                f"{picture.name} is {image.width}x{image.height}, and the first is "
                f"{size[0]}x{size[1]}.",
                "Bring the pictures to one size, such as with --set data.size=64.",
            )
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())

    def _sized(self, picture: Encoded) -> Image.Image:
        image = picture.open()
        if self.fitted:
            return self.fitted(image)
        return image.resize((self.side, self.side)) if self.side else image


def _are_grey(pixels: torch.Tensor) -> bool:
    return all(torch.equal(pixels[:, 0], pixels[:, channel]) for channel in (1, 2))


@dataclass(frozen=True)
class Transformed:
    """As timm prepares pictures for one of its models."""

    column: str
    how: PictureTransform
    side: int | None
    """In place of the model's own size."""

    def __call__(self, table: Table) -> torch.Tensor:
        from timm.data import create_transform

        channels, *sides = self.how.input_size
        shape = (channels, self.side, self.side) if self.side else (channels, *sides)
        with loading(*_TRANSFORMING):
            transform = create_transform(**self.how.model_dump() | {"input_size": shape})

        def transformed(picture: Encoded) -> torch.Tensor:
            image = picture.open(shown=False)
            values: torch.Tensor = transform(image.convert("L" if channels == 1 else "RGB"))
            return values

        makers = [partial(transformed, each) for each in pictures_in(table, self.column)]
        values = Streamed(makers, torch.empty(0, *shape))
        with loading(*_TRANSFORMING):
            # A transform that does not work fails on the first picture.
            values[0]
        return values.whole() if is_held(values.nbytes) else values


def sized_for(model: str) -> Callable[[Image.Image], Image.Image]:
    """As the processor of a model from the hub resizes and crops."""
    process = from_hub("AutoImageProcessor", model)

    def sized(image: Image.Image) -> Image.Image:
        made = process(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        pixels = made["pixel_values"][0].permute(1, 2, 0).float().round().clamp(0, 255)
        return Image.fromarray(pixels.to(torch.uint8).numpy())

    return sized
