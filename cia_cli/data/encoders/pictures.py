"""A column of encoded pictures."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub, loading
from cia_cli.data.guards import require_bytes
from cia_cli.data.images import as_shown
from cia_cli.data.table import Table
from cia_cli.schema.profile import PictureTransform


@dataclass
class Pictures:
    column: str
    side: int | None = None
    """Resize to this square."""
    grey: bool | None = None
    """Settled by the first table: whether all its pictures are."""
    fitted: Callable[[Image.Image], Image.Image] | None = None
    """Brings a picture to the model's size."""

    def __call__(self, table: Table) -> torch.Tensor:
        width, height = size = self._sized(next(opened(table, self.column))[1]).size
        what = f"{len(table):,} pictures of {width}x{height}"
        require_bytes(len(table) * height * width * 3, what)
        pixels = np.empty((len(table), 3, height, width), dtype=np.uint8)
        grey = True
        for row, (name, image) in enumerate(opened(table, self.column)):
            image = self._sized(image)
            if image.size != size:
                raise InputError(
                    f"{name} is {image.width}x{image.height}, and the first is {width}x{height}.",
                    "Bring the pictures to one size, such as with --set data.size=64.",
                )
            picture = np.asarray(image)
            pixels[row] = picture.transpose(2, 0, 1)
            grey = grey and bool((picture == picture[..., :1]).all())
        if self.grey is None:
            self.grey = grey
        return torch.from_numpy(pixels[:, :1].copy() if self.grey and grey else pixels)

    def _sized(self, image: Image.Image) -> Image.Image:
        if self.fitted:
            return self.fitted(image)
        return image.resize((self.side, self.side)) if self.side else image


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
        height, width = (self.side, self.side) if self.side else sides
        shape = len(table), channels, height, width
        require_bytes(4 * int(np.prod(shape)), f"{len(table):,} pictures of {width}x{height}")
        with loading("timm's transform", "Correct data.transform, or give a --preprocess."):
            transform = create_transform(**self.how.model_dump() | {"input_size": shape[1:]})
            values = torch.empty(shape)
            for row, (_, image) in enumerate(opened(table, self.column, shown=False)):
                values[row] = transform(image.convert("L" if channels == 1 else "RGB"))
        return values


def sized_for(model: str) -> Callable[[Image.Image], Image.Image]:
    """As the processor of a model from the hub resizes and crops."""
    process = from_hub("AutoImageProcessor", model)

    def sized(image: Image.Image) -> Image.Image:
        made = process(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        pixels = made["pixel_values"][0].permute(1, 2, 0).float().round().clamp(0, 255)
        return Image.fromarray(pixels.to(torch.uint8).numpy())

    return sized


def opened(table: Table, column: str, shown: bool = True) -> Iterator[tuple[str, Image.Image]]:
    """Each picture, with words that name it. `shown` gives it as a viewer shows it."""
    for row, cell in enumerate(table.filled(column)):
        content, path = cell.as_py(), None
        if isinstance(content, dict):
            content, path = content["bytes"], content.get("path")
        name = f"The picture {path or f'of record {row}'} in the column '{column}' of {table.where}"
        try:
            image: Image.Image = Image.open(io.BytesIO(content or b""))
            image.load()
            image = as_shown(image) if shown else image
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{name} is missing, damaged or oversized.",
                "Replace it or drop that row. The file must hold each picture's bytes, not its "
                "path. If the column is not of pictures, drop the column.",
            ) from error
        yield name, image
