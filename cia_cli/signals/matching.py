"""Matches records' gradients with a round's updates, tensor by tensor, in whitened metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import nn

from cia_cli.base.hashing import digest
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader
from cia_cli.core.weights import Weights
from cia_cli.signals.backward import Pass, probe, trained_tensors
from cia_cli.signals.deflation import Deflation, gather
from cia_cli.signals.factors import Lookups, suited_to
from cia_cli.signals.gradients import stacked
from cia_cli.signals.moments import TINY, AxisMap
from cia_cli.signals.own_moments import OWN_BATCH, fix_statistics, own_moments, positions
from cia_cli.signals.passes import KeptPass, Passes, Scratch
from cia_cli.signals.whitening import METRICS, OwnMoments, filled_in, without_adam

_FEWEST_OWN, _MOST_READ_ONCE, _FOR_STATISTICS = 500, 900, 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class Matching:
    """How `signals.matches` compares gradients with updates."""

    own: Records
    """Records of the attacker's own, which fit the metrics and give BatchNorm its statistics."""
    tensors: tuple[str, ...]
    """Their names in the state dict."""
    metrics: tuple[str, ...] = ("pooled",)
    """`pooled`; `own` for an adapter or a single update; `low-rank` for an adapter that was merged;
    or for noisy updates `banded` or `scaled`. Add `-adam` to undo Adam's scaling, or
    `-half-adam` to undo half of it.
    """
    deflated: bool = False
    """Whether to take out of each narrow matrix what the `own` records' gradients explain."""
    fitted_at: Loader | None = None
    """One model at which the own records are read for all rounds. None is each round's start."""
    taken_at: Loader | None = None
    """The model at which the gradients are taken. None is the round's start."""
    views: Mapping[str, Callable[[Records], Records]] = field(default_factory=dict)
    """The forms in which clients may have seen a record, under names that tell them apart in the
    cache. What one makes of a record must not depend on the batch. With none, it is taken as it is.
    """

    @property
    def identity(self) -> object:
        at = [digest(self.fitted_at())] if self.fitted_at else []
        further = *at, *["deflated"] * self.deflated
        return self.own.fingerprint, self.tensors, self.metrics, list(self.views), *further


_Filter = tuple[torch.Tensor, tuple[AxisMap, AxisMap]]
"""One tensor's updates in one metric, and the maps that give a gradient's length in that metric."""


@dataclass
class _Fitter:
    """Fits one tensor's metric, on the first block of updates where there are several."""

    kind: str
    own: OwnMoments
    positions: int
    deflation: Deflation | None = None

    def fit(self, updates: torch.Tensor) -> None:
        self.metric = METRICS[self.kind.removesuffix("-adam").removesuffix("-half")](
            updates, self.own
        )
        self.lengths = self.metric.length_maps(self.positions)

    def plain(self, updates: torch.Tensor) -> torch.Tensor:
        """The updates, taken back towards a sum of gradients."""
        if self.kind.endswith("-adam"):
            return without_adam(updates, self.own, 0.5 if "-half-" in self.kind else 1)
        return filled_in(updates, self.own) if self.kind == "banded" else updates

    def filter(self, updates: torch.Tensor) -> _Filter:
        return (self.deflation or self.metric).filters(updates), self.lengths


def largest_tensors(
    passes: Passes, own: Records, start: Weights, ends: Sequence[Loader], share: float
) -> dict[str, int]:
    """What a tensor gives away grows with its size, and small ones are no cheaper to read."""
    tensors, changed = trained_tensors(passes.network), set[str]()
    for end in (load() for load in ends):
        # Averaging rounds a frozen tensor's last digit.
        unsure = tensors.keys() - changed
        changed |= {n for n in unsure if not torch.allclose(start[n], end[n], rtol=5e-7, atol=0)}
    probed = probe(passes.network, tensors, own, passes.runtime)
    sizes = {name: probed.shape(name).numel() for name in probed.used if name in changed}
    # Most of an embedding is out of any one record's reach, so it must not crowd out the rest.
    rest = sorted((n for n in sizes if not _is_table(probed, n)), key=lambda name: -sizes[name])
    *before, total = accumulate((sizes[name] for name in rest), initial=0)
    kept = [name for name, held in zip(rest, before, strict=True) if held < share * total]
    return {name: size for name, size in sizes.items() if name in kept or name not in rest}


def matches(
    passes: Passes,
    records: Records,
    start: Weights,
    result: Loader,
    ends: Sequence[Loader],
    how: Matching,
    moments: Mapping[str, OwnMoments] | None,
    scratch: Scratch,
) -> torch.Tensor:
    """Records x views x values: the log of `Pass.scales`, then metrics x tensors x ends."""
    network, runtime = passes.network, passes.runtime
    views, own = _views(how), _interleaved(how)
    later = (load() for load in (result, *ends))
    fix_statistics(
        network, own[: _FOR_STATISTICS if how.deflated else OWN_BATCH].to(runtime.device), later
    )
    every = dict(network.named_parameters())
    if not passes.keeps:
        network.requires_grad_(False)
    tensors = {name: every[name].requires_grad_() for name in how.tensors}
    probed = probe(network, tensors, own, runtime)
    if moments is None:
        with_adam = any(name.endswith("-adam") for name in how.metrics)
        # Enough for two rows to each entry of the widest input.
        needed = (2 * probed.shape(name)[1] // positions(probed, name) for name in tensors)
        moments = own_moments(probed, own[: max(_FEWEST_OWN, *needed)], runtime, with_adam)
    fitters = {
        name: [_Fitter(kind, moments[name], positions(probed, name)) for kind in how.metrics]
        for name in tensors
    }
    values = torch.zeros(len(records), len(views), len(how.metrics), len(tensors), len(ends))
    scales = torch.zeros(len(records), len(views), 1)
    for columns, stacks, _ in stacked(probed, start, ends, 2 * len(how.metrics)):
        plain = {name: [f.plain(stacks[name]) for f in fitters[name]] for name in tensors}
        stacks.clear()
        if columns.start == 0:
            _fit(fitters, plain, scratch if how.deflated else None)
            deflations = [f.deflation for each in fitters.values() for f in each if f.deflation]
            gather(deflations, probed, own, runtime)
        filters = {n: list(map(_Fitter.filter, fitters[n], plain.pop(n))) for n in tensors}
        for place, view in enumerate(views):
            for rows, forward in passes.over(view(records), probed):
                each = [_matched(forward, name, filters[name]) for name in tensors]
                values[rows, place, :, :, columns] = torch.stack(each, dim=2).cpu()
                scales[rows, place, 0] = forward.scales.log().float()
    return torch.cat([scales, values.flatten(2)], dim=2)


def lasting_moments(network: nn.Module, how: Matching, runtime: Runtime) -> dict[str, OwnMoments]:
    """For every round and metric. Taken once, they can afford more records."""
    own, every = _interleaved(how)[:_MOST_READ_ONCE], dict(network.named_parameters())
    tensors = {name: every[name] for name in how.tensors}
    return own_moments(probe(network, tensors, own, runtime), own, runtime, squares=True)


def _fit(
    fitters: Mapping[str, Sequence[_Fitter]],
    updates: Mapping[str, Sequence[torch.Tensor]],
    scratch: Scratch | None,
) -> None:
    """With a `scratch`, those that gain by it also get a deflation."""
    for name in fitters:
        for fitter, plain in zip(fitters[name], updates[name], strict=True):
            fitter.fit(plain)
            deflation = scratch and Deflation(name, fitter.metric, fitter.lengths, scratch)
            fitter.deflation = deflation if deflation and deflation.is_worthwhile else None


def _is_table(probed: Pass, name: str) -> bool:
    return name in probed.by_rule and isinstance(next(probed.gradients(name)), Lookups)


def _views(how: Matching) -> list[Callable[[Records], Records]]:
    return list(how.views.values()) or [replace]


def _interleaved(how: Matching) -> Records:
    """The own records take the views in turn, so that any first few of them have all."""
    own, views = how.own, _views(how)
    places = [torch.arange(len(own))[first :: len(views)] for first in range(len(views))]
    first, *rest = (view(own[rows]) for view, rows in zip(views, places, strict=True) if len(rows))
    return sum(rest, first)[torch.cat(places).argsort()]


def _matched(forward: Pass | KeptPass, name: str, filters: Sequence[_Filter]) -> torch.Tensor:
    """Records x filters x updates."""
    rows = []
    for part in forward.gradients(name):
        part = suited_to(part, sum(len(updates) for updates, _ in filters))
        products = torch.stack([part.products(updates) for updates, _ in filters], dim=1)
        squares = torch.stack([part.mapped(*maps).squared_norms() for _, maps in filters], dim=1)
        rows.append(products / squares.clamp_min(TINY).sqrt()[..., None])
    return torch.cat(rows)
