"""Records in the forms in which a training that augments may have seen them."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.core.crops import Crop, has_masks, padded
from cia_cli.core.records import Records
from cia_cli.signals.windows import Cuts, Windows

Views = Mapping[str, Callable[[Records], Records]]
_AS_IT_IS: Views = {"": replace}
# Of one picture. With fewer crops, a convolution over the whole of it would do more than it saves.
_FEWEST_SHARING = 16


@dataclass(frozen=True, eq=False)
class Viewed:
    """Pairs of a record and a view. A view is made only for a batch, and on the device."""

    records: Records
    views: Views
    rows: Ints
    which: Ints
    """Each pair's view, by its place."""

    @classmethod
    def in_all(cls, records: Records, views: Views | None = None) -> "Viewed":
        views = views or _AS_IT_IS
        return cls(records, views, *np.divmod(np.arange(len(records) * len(views)), len(views)))

    @classmethod
    def in_turn(cls, records: Records, views: Views) -> "Viewed":
        """The records take the views in turn, so that any first few of them have all."""
        views, rows = views or _AS_IT_IS, np.arange(len(records))
        return cls(records, views, rows, rows % len(views))

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, count: int) -> "Viewed":
        return replace(self, rows=self.rows[:count], which=self.which[:count])

    @cached_property
    def names(self) -> list[tuple[bytes, str]]:
        """They tell one pair from another by its content."""
        views = np.array(list(self.views), dtype=object)[self.which]
        return list(zip(self.records.hashes[self.rows].tolist(), views, strict=True))

    @cached_property
    def sharing(self) -> int:
        """How many pairs share the work of one picture, as `Windows`."""
        each = len(self) // len(self.records)
        return each if self._corners is not None and each >= _FEWEST_SHARING else 1

    @cached_property
    def _corners(self) -> Ints | None:
        """Each view's `Crop`, if all are crops of plain pictures."""
        crops = [astuple(view) for view in self.views.values() if isinstance(view, Crop)]
        is_plain = not (has_masks(self.records) or self.records.fields)
        return np.array(crops, dtype=int) if is_plain and len(crops) == len(self.views) else None

    def batch(self, places: Ints, device: torch.device) -> tuple[Ints, Records]:
        """Those pairs, with their places in the order that the batch has."""
        if self._corners is not None:
            return places, self._cropped(
                self.rows[places], self._corners[self.which[places]], device
            )
        places = places[self.which[places].argsort(kind="stable")]
        plain, views = self.records[self.rows[places]].to(device), list(self.views.values())
        each = zip(*np.unique(self.which[places], True, return_counts=True), strict=True)
        first, *rest = parts = [views[view](plain[at : at + n]) for view, at, n in each]
        if not rest:
            return places, first
        fields = {name: torch.cat([part.fields[name] for part in parts]) for name in first.fields}
        stored, labels = torch.cat([p.stored for p in parts]), torch.cat([p.labels for p in parts])
        return places, Records(stored, labels, fields, first.name)

    def _cropped(self, rows: Ints, corners: Ints, device: torch.device) -> Records:
        rows, picture = np.unique(rows, return_inverse=True)
        corners[:, 0] = corners[:, 0] * len(rows) + picture
        plain, places = self.records[rows].to(device), torch.from_numpy(corners).to(device)
        whole = padded(plain.stored)
        cuts = Cuts(torch.cat([whole, whole.flip(-1)]), places, plain.shape[1:])
        stored = Windows(cuts) if self.sharing > 1 else cuts.cut_out()
        return Records(stored, plain.labels[places[:, 0] % len(rows)], name=plain.name)
