"""A column of masks: a class for each pixel, as a picture or an array."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.core.records import IGNORED
from cia_cli.data.encoders.pictures import pictures_in
from cia_cli.data.guards import require_bytes
from cia_cli.data.images import upright
from cia_cli.data.labels import Labels
from cia_cli.data.table import Table, is_array, is_picture
from cia_cli.schema.profile import DataOptions

_VOID, _MOST_CLASSES = 255, 254
_REMEDY = "Give each pixel's class as a whole number or a colour, in PNG files or arrays."


@dataclass(frozen=True, kw_only=True)
class Masks(Labels):
    values: tuple[int, ...]
    """Each class's value in a mask. A colour is one number."""
    side: int | None

    @classmethod
    def fit(cls, table: Table, options: DataOptions) -> "Masks":
        """255 is a pixel with no label, as in Pascal VOC, unless the masks are black and white."""
        blank = cls(options.label, (), values=(), side=options.size)
        found = {int(value) for mask in blank._read(table) for value in np.unique(mask)}
        if found != {0, _VOID}:
            found = {value for value in found if value >= 0 and value != _VOID}
        if len(found) > _MOST_CLASSES or {1, _VOID - 1} <= found:
            raise InputError(
                f"The masks '{options.label}' have {len(found):,} values: JPEG blurs them.", _REMEDY
            )
        are_places = max(found, default=0) < _VOID
        count = max(max(found, default=0) + 1, len(options.classes))
        values = tuple(range(count) if are_places else sorted(found))
        names = (f"#{value % 2**24:06x}" if value > _VOID else str(value) for value in values)
        given = options.classes if len(options.classes) == len(values) else ()
        return replace(blank, names=tuple(given or names), values=values)

    def __call__(self, table: Table) -> torch.Tensor:
        masks, known = list[Ints](), np.array(self.values)
        for row, mask in enumerate(self._read(table)):
            if not masks:
                require_bytes(2 * len(table) * mask.size, "The masks")
            has_class = np.isin(mask, known)
            if len(odd := mask[~has_class & (mask != _VOID) & (mask >= 0)]):
                raise InputError(
                    f"Mask {row} of {table.where} has the value {odd[0]}, which is no class's.",
                    _REMEDY,
                )
            if masks and mask.shape != masks[0].shape:
                raise InputError(
                    f"The masks of {table.where} differ in size.",
                    "Bring them and the pictures to one size, such as with --set data.size=64.",
                )
            masks.append(np.where(has_class, known.searchsorted(mask), IGNORED).astype(np.int16))
        return torch.from_numpy(np.stack(masks))

    def _read(self, table: Table) -> Iterator[Ints]:
        kind = table.column(self.column, "--label").type
        if not (is_picture(kind) or is_array(kind)):
            raise InputError(f"The column '{self.column}' holds {kind}, and no masks.", _REMEDY)
        pictures = pictures_in(table, self.column) if is_picture(kind) else []
        decoded = (_values(each.open(shown=False)) for each in pictures)
        for mask in decoded if pictures else table.array(self.column):
            if (mask := mask.squeeze()).ndim != 2 or (mask % 1).any():
                raise InputError(f"The masks '{self.column}' are no maps of classes.", _REMEDY)
            image = Image.fromarray(mask.astype(np.int32))
            size = (self.side, self.side) if self.side else image.size
            yield np.asarray(image.resize(size, Image.Resampling.NEAREST))


def _values(mask: Image.Image) -> Ints:
    """A palette's index, a shade of grey, or a colour as a number above those."""
    mask = upright(mask)
    if len(mask.getbands()) == 1:
        return np.asarray(mask).astype(np.int64)
    channels = np.asarray(mask.convert("RGB")).astype(np.int64)
    is_grey = (channels == channels[..., :1]).all(axis=2)
    return np.where(is_grey, channels[..., 0], 2**24 + channels @ [2**16, 2**8, 1])
