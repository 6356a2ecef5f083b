"""Kinds whose attacks give each record a score, or one for each client."""

from typing import cast

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.core.truth import CANARIES, Role
from cia_cli.kinds.base import BUILT_IN, Kind, SpecT
from cia_cli.schema.specs import Spec
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.runner import checked

CANDIDATES: tuple[Role, ...] = ("evaluate", "calibrate", "select", "unknown", "own", *CANARIES)
"""An audit's attacks all score these, and so share their cached signals."""


class ScoringKind(Kind[SpecT]):
    def scores(self, case: RunCase, spec: SpecT, rows: Ints, last_round: int | None) -> Floats:
        scores = case.attack(spec, case.dataset.records[rows], last_round)
        return checked(spec, scores, (len(rows),))

    def call(self, case: RunCase, spec: SpecT) -> Floats:
        return scores_by_row(case, spec, *CANDIDATES)


def scores_of(case: RunCase, spec: Spec, rows: Ints, last_round: int | None = None) -> Floats:
    """The plugin's scores for those records, had it seen the run up to `last_round`."""
    return cast(ScoringKind[Spec], BUILT_IN[spec.kind]).scores(case, spec, rows, last_round)


def scores_by_row(case: RunCase, spec: Spec, *roles: Role, last_round: int | None = None) -> Floats:
    """The scores of those roles' records, indexed by the data set's rows. The rest are NaN."""
    return spread(case, rows := case.rows(*roles), scores_of(case, spec, rows, last_round))


def spread(case: TrainingCase, rows: Ints, scores: Floats) -> Floats:
    by_row = np.full((len(case.truth.role), *scores.shape[1:]), np.nan)
    by_row[rows] = scores
    return by_row
