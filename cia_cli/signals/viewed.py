"""Records in the forms in which a training that augments may have seen them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.core.records import Records

Views = Mapping[str, Callable[[Records], Records]]
_AS_IT_IS: Views = {"": replace}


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

    def batch(self, places: Ints, device: torch.device) -> tuple[Ints, Records]:
        """Those pairs, with their places in the order that the batch has."""
        places = places[self.which[places].argsort(kind="stable")]
        plain, views = self.records[self.rows[places]].to(device), list(self.views.values())
        each = zip(*np.unique(self.which[places], True, return_counts=True), strict=True)
        first, *rest = parts = [views[view](plain[at : at + n]) for view, at, n in each]
        if not rest:
            return places, first
        fields = {name: torch.cat([part.fields[name] for part in parts]) for name in first.fields}
        stored, labels = torch.cat([p.stored for p in parts]), torch.cat([p.labels for p in parts])
        return places, Records(stored, labels, fields, first.name)
