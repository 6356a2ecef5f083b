"""Gives each record's gradient at one model. It is taken once, and kept for the other attacks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from cia_cli.base.arrays import Ints
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.models.checkpointing import checkpoint
from cia_cli.models.layout import mixes_records
from cia_cli.models.precision import round_frozen
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.batches import record_batcher, widths_of
from cia_cli.signals.factors import Gradients, changed, smallest, wide
from cia_cli.signals.scratch import Scratch
from cia_cli.signals.survey import Survey
from cia_cli.signals.viewed import Viewed

T = TypeVar("T")
_Parts = Callable[[str], Iterator[Gradients]]

_MOST_OF_THE_MODEL = 0.02


def is_adapted(network: nn.Module) -> bool:
    """Whether only an adapter or a head trains, on a large model that stays as it is."""
    trained = trained_tensors(network).values()
    tables = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
    entries = sum(each.numel() for each in network.parameters())
    return not (
        sum(each.numel() for each in trained) > _MOST_OF_THE_MODEL * entries
        or any(table.weight.requires_grad for table in tables)
        or any(each.ndim > 2 for each in trained)
        or mixes_records(network)
    )


@dataclass(frozen=True)
class Batch:
    """The gradients of some records, fresh or kept."""

    places: Ints
    """Of the records, among those that were asked for."""
    scales: torch.Tensor
    """As `Pass.scales`."""
    gradients: _Parts
    """As `Pass.gradients`."""


@dataclass(frozen=True)
class _Kept:
    names: list[tuple[bytes, str]]
    scales: torch.Tensor
    parts: dict[str, list[tuple[int, Gradients]]]
    """For each tensor: each part's length, and the part with `Stored` in place of its tensors."""
    built: set[str]
    """The tensors whose factors were given up for smaller matrices."""

    def read(self, work: Callable[..., T], rows: Ints, places: Ints, part: slice) -> T:
        """What the `work` makes of that `part` of those `rows`, which have those `places`."""
        return work(places[part], self.scales[rows[part]], partial(self._gradients, rows[part]))

    def _gradients(self, rows: Ints, name: str) -> Iterator[Gradients]:
        """Of those `rows`, which must be in order."""
        first = 0
        for length, part in self.parts[name]:
            if len(own := rows[(first <= rows) & (rows < first + length)] - first):
                yield changed(part, partial(_loaded, own if len(own) < length else None))
            first += length


@dataclass(frozen=True)
class Shelf:
    """Where the gradients at one model are kept."""

    scratch: Scratch
    key: str
    tensors: Sequence[str]
    """Those that are worth keeping, the most wanted first."""
    expected: int
    """How many gradients will be kept in all, at this model and at the others."""
    on_disk: bool = True

    @property
    def kept(self) -> list[_Kept]:
        return self.scratch.once(("gradients", self.key), list)


@dataclass(frozen=True)
class Passes:
    """The passes at one model. Its network is built only if a gradient is not on the `shelf`."""

    build: Callable[[], nn.Module]
    skeleton: nn.Module
    survey: Survey
    runtime: Runtime
    shelf: Shelf | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, network: nn.Module, records: Records, runtime: Runtime) -> "Passes":
        """For records like these, and with nothing kept."""
        return cls(lambda: network, network, Survey.of(network, records, runtime), runtime)

    @cached_property
    def network(self) -> nn.Module:
        network = self.build()
        if self.survey.is_checkpointed:
            checkpoint(network)
        if self.runtime.rounds_passes(network):
            round_frozen(network, self.runtime)
        return network

    def over(
        self,
        pairs: Viewed,
        tensors: Collection[str],
        work: Callable[[Batch], T],
        *,
        keep: bool = True,
        as_factors: bool = False,
        rounded: bool = False,
    ) -> Iterator[tuple[Ints, T]]:
        """Places among the `pairs` in any order, with what the `work` makes of their gradients.

        Where memory runs out, the `work` is called again on fewer records. With
        `as_factors`, no matrix has been built. `rounded` gradients come in bfloat16.
        """
        lacking, typed = np.ones(len(pairs), dtype=bool), _rounded if rounded else wide

        def read(places: Ints, scales: torch.Tensor, parts: _Parts) -> tuple[Ints, T]:
            batch = Batch(places, scales, lambda name: (changed(p, typed) for p in parts(name)))
            return places, work(batch)

        for kept, rows, theirs in self._from_shelf(pairs, tensors, as_factors):
            lacking[theirs] = False
            some_of = partial(kept.read, read, rows, theirs)
            yield from record_batcher(len(rows)).each("scoring", len(rows), some_of)
        if not len(places := np.flatnonzero(lacking)):
            return
        widths = widths_of(self.skeleton, pairs.records)[pairs.rows]
        keeping = self._to_keep(widths) if keep and pairs.sharing == 1 else []
        ruled = (name for name in keeping if self.survey.matrices[name].has_rule)
        noted = self._only({*tensors, *ruled})
        precision = partial(self.runtime.gradient_precision, self.skeleton)

        def fresh(some: Ints) -> tuple[Ints, T]:
            ordered, records = pairs.batch(places[some], self.runtime.device)
            made = Pass(self.network, noted, records, precision, self.survey.axes)
            compact = {name: list(self._compact(made, name)) for name in keeping if name in noted}

            def parts(name: str) -> Iterator[Gradients]:
                if as_factors:
                    return map(self._as_kept, made.gradients(name))
                if rounded and name not in compact:
                    return map(smallest, made.gradients(name, rounded=True))
                return (part for part, _ in compact.get(name) or self._compact(made, name))

            done = read(ordered, made.scales, parts)
            if compact:
                self._keep([pairs.names[place] for place in ordered], made.scales, compact)
            return done

        batches = self.survey.footprint.batches(widths[places], self.runtime, fresh, pairs.sharing)
        yield from (done for _, done in batches)

    def _compact(self, made: Pass, name: str) -> Iterator[tuple[Gradients, bool]]:
        """In the form in which they are kept, so that no result depends on whether they were.

        Each part comes with whether it was built for that.
        """
        for part in made.gradients(name):
            yield self._as_kept(small := smallest(part)), small is not part

    def _as_kept(self, part: Gradients) -> Gradients:
        """Whitening magnifies rounding, so only what a pass made in 16 bits is kept in them."""
        return changed(part, _rounded) if self.survey.is_rounded else part

    def _only(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Frozen, the other tensors spare the pass their inputs, and the layers before these."""
        every = dict(self.network.named_parameters())
        tensors = {name: every[name].requires_grad_(name in names) for name in self.survey.matrices}
        return {name: tensor for name, tensor in tensors.items() if name in names}

    def _from_shelf(
        self, pairs: Viewed, tensors: Collection[str], as_factors: bool
    ) -> Iterator[tuple[_Kept, Ints, Ints]]:
        """Each batch that has some of the `pairs`, with its rows of them and their places."""
        if not (self.shelf and self.shelf.kept):
            return
        place_of = {name: place for place, name in enumerate(pairs.names)}
        for kept in list(self.shelf.kept):
            if kept.parts.keys() >= {*tensors} and not (as_factors and kept.built & {*tensors}):
                places = np.array([place_of.pop(name, -1) for name in kept.names])
                if len(rows := np.flatnonzero(places >= 0)):
                    yield kept, rows, places[rows]

    def _to_keep(self, widths: Ints) -> list[str]:
        """The first of the shelf's tensors, as many as will fit for all records and models."""
        if (shelf := self.shelf) is None:
            return []
        room = shelf.scratch.room(self.runtime, shelf.on_disk) / shelf.expected
        each = 2 if self.survey.is_rounded else 4
        sums = accumulate(each * self.survey.matrices[n].kept(widths.mean()) for n in shelf.tensors)
        return [name for name, total in zip(shelf.tensors, sums, strict=True) if total <= room]

    def _keep(
        self,
        names: list[tuple[bytes, str]],
        scales: torch.Tensor,
        compact: dict[str, list[tuple[Gradients, bool]]],
    ) -> None:
        assert self.shelf
        put = partial(self.shelf.scratch.put, runtime=self.runtime, on_disk=self.shelf.on_disk)
        parts = {n: [(len(p), changed(p, put)) for p, _ in each] for n, each in compact.items()}
        if all(None not in vars(part).values() for each in parts.values() for _, part in each):
            built = {name for name, each in compact.items() if each[0][1]}
            self.shelf.kept.append(_Kept(names, scales, parts, built))


def _rounded(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16() if values.is_floating_point() else values


def _loaded(rows: Ints | None, stored: Any) -> Any:
    return stored() if rows is None else stored()[rows]
