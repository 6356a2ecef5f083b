"""What defences leave in an update: exact zeros, few distinct values, a flat spectrum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from cia_cli.checks.base import Inspection, check
from cia_cli.core.stream import effective
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, Mark
from cia_cli.sources.rounds.rounding import ROUNDED_AWAY
from cia_cli.sources.run_case import RunCase

_UPDATES_READ, _SIDE, _NARROWEST, _FEWEST_ENTRIES = 3, 256, 8, 500
# The share of zeros, the gap above them as a share of the median, and the values of 8 bits or so.
_SPARSE, _GAP, _MOST_LEVELS = 0.3, 0.1, 300
# How flat a spectrum must be for noise to be possible, and to be certain.
_MAY_BE_NOISE, _IS_NOISE = 0.7, 0.9


@dataclass(frozen=True)
class Marks:
    certain: frozenset[Mark]
    possible: frozenset[Mark]
    borne_out: frozenset[Mark]
    """Those of the declared defences that show."""
    undeclared: list[Mark]

    @classmethod
    def of(cls, case: RunCase) -> "Marks":
        """In a few updates of the middle round, or in its result if it has no updates."""
        rounds = [round for round in case.rounds if round.updates] or effective(case.rounds)
        round = rounds[len(rounds) // 2]
        start, found = round.start(), []
        sent = [(update.load, update.kind) for update in round.updates[:_UPDATES_READ]]
        for load, kind in sent or [(round.mean or round.result, "weights")]:
            # In the model's order, since the last layer is read apart and files have any order.
            whole = load()
            tensors = {n: whole[n] for n in case.layout.trained if n in whole and whole[n].ndim > 1}
            origin = {n: 0 * t if kind == "gradient" else start[n] for n, t in tensors.items()}
            tensors.pop(case.layout.embedding or "", None)
            found.append(_read([(origin[n].flatten(1), t.flatten(1)) for n, t in tensors.items()]))
        certain, possible = (frozenset.intersection(*each) for each in zip(*found, strict=True))
        specs = installed().of_kind(Defence)
        declared = {mark for use in case.recipe.defences.uses for mark in specs[use.name].marks}
        # Rounding leaves the same marks as sparsification or quantisation.
        readable = case.run.manifest.recording and ROUNDED_AWAY not in case.premises
        undeclared = sorted(certain - declared) if readable else []
        return cls(certain, possible, possible & declared, undeclared)


@check(reads="weights")
def undeclared_defences(inspection: Inspection) -> Iterator[Premise]:
    case, defences = inspection.case, installed().of_kind(Defence)
    if case.run.manifest.recording and any(each.name in ON_ROUNDS for each in inspection.tested):
        for mark in Marks.of(case).undeclared:
            names = " or ".join(name for name, spec in defences.items() if mark in spec.marks)
            cause = f"the updates are {mark}, and no such defence was declared"
            remedy = f"An attack that knows of it may find more. Add --defence {names}."
            yield Premise.of("power", "failed", cause, remedy, adversaries=ON_ROUNDS)


def _read(matrices: Sequence[tuple[Tensor, Tensor]]) -> tuple[frozenset[Mark], frozenset[Mark]]:
    """The marks that are certain, and those that are possible, in pairs of a start and an end."""
    pairs = [(start, end) for start, end in matrices if not torch.equal(start, end)]
    changes = [end - start for start, end in pairs]
    if sum(change.numel() for change in changes) < _FEWEST_ENTRIES:
        return frozenset(), frozenset(get_args(Mark))
    entries = torch.cat([change.flatten() for change in changes]).abs()
    zeros, sent = float((entries == 0).float().mean()), entries[entries > 0]
    # Dead units and unused inputs leave zeros too, but no gap below the smallest entry, and in the
    # last layer only whole columns. A lower rank leaves whole rows there.
    last = changes[-1][changes[-1].any(dim=1)][:, changes[-1].any(dim=0)]
    holes = float((last == 0).float().mean())
    start, end = max(pairs, key=lambda pair: pair[0].numel())
    few_values = _levels(start, end) <= min(_MOST_LEVELS, (start != end).sum().item() / 20)
    sparse = zeros > _SPARSE and (holes > _SPARSE or bool(sent.min() > _GAP * sent.median()))
    flat = [_flatness(change) for change in changes if min(change.shape) >= _NARROWEST]
    narrow = (_flatness(change) for change in changes if change.numel() >= _SIDE)
    # A lone layer on independent inputs can be flat by itself.
    certain: dict[Mark, bool] = {
        "quantised": few_values,
        "sparse": sparse and not few_values,
        "noisy": len(flat) > 1 and min(flat) > _IS_NOISE and not (sparse or few_values),
    }
    possible: dict[Mark, bool] = {
        "quantised": few_values,
        "sparse": sparse,
        "noisy": min(flat or narrow, default=1) > _MAY_BE_NOISE,
    }
    return frozenset(filter(certain.get, certain)), frozenset(filter(possible.get, possible))


def _levels(start: Tensor, end: Tensor) -> int:
    """The distinct values of the change, but for the rounding of adding it to the start."""
    values = (end - start).flatten()[:100_000].sort().values
    rounding = 2 * torch.finfo(end.dtype).eps * float(end.abs().max())
    steps = values.diff()
    # Small changes that lie closer than the rounding are many values, not one.
    smeared = float(steps[steps <= rounding].sum()) / max(rounding, 1e-300)
    return 1 + int((steps > rounding).sum() + smeared)


def _flatness(change: Tensor) -> float:
    """Near 1 if its weak directions and rows are as strong as with its entries shuffled."""
    part = change[:_SIDE, :_SIDE].float()
    order = torch.randperm(part.numel(), generator=torch.Generator().manual_seed(0))

    def lows(matrix: Tensor) -> Tensor:
        rows, columns = (matrix.norm(dim=axis).quantile(0.1) for axis in (1, 0))
        return torch.stack([torch.linalg.svdvals(matrix).median(), rows, columns])

    return float((lows(part) / lows(part.flatten()[order].view_as(part))).nan_to_num().min())
