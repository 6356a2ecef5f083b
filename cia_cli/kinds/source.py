"""Scores a source attack against the truth, beside what the labels alone give away."""

from typing import cast

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.core.truth import Truth
from cia_cli.kinds.base import BUILT_IN, CANDIDATES, ScoringKind, common_fields, scores_by_row
from cia_cli.schema.documents.attacks import SourceDocument, SourceFigures
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import SourceAttack, Spec
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import share_by_group
from cia_cli.threat.runner import checked


def source_accuracy(case: RunCase, guess: Ints, rows: Ints) -> Figure:
    """The share of the members among those `rows` that are given to their owner."""
    member, right = case.truth.member[rows], guess == case.truth.owner[rows]
    return cast(Figure, share_by_group(right[member], case.units[rows][member]))


def label_only_guess(labels: Ints, truth: Truth) -> Ints:
    """For every record, the client that holds the most records of its class."""
    holdings = np.zeros((labels.max() + 1, len(truth.clients)), dtype=np.int64)
    np.add.at(holdings, (labels[truth.member], truth.owner[truth.member]), 1)
    return np.asarray(holdings.argmax(axis=1)[labels])


def judge_sources(
    case: RunCase, spec: SourceAttack, by_client: Floats, rows: Ints, round: int
) -> SourceFigures:
    """The figures of records x clients scores, on the members among their `rows`."""
    by_label = label_only_guess(case.dataset.label_groups, case.truth)
    return SourceFigures(
        method=spec.name,
        round=round,
        accuracy=source_accuracy(case, by_client.argmax(axis=1), rows),
        label_only_accuracy=source_accuracy(case, by_label[rows], rows),
        chance=1 / len(case.truth.clients),
        by_round=[],
    )


class Source(ScoringKind[SourceAttack]):
    spec = SourceAttack

    def scores(self, case: RunCase, spec: Spec, rows: Ints, last_round: int | None) -> Floats:
        if not case.truth.owners_known:
            raise NotApplicableError(
                "Which client holds each member is not known.", "Give --client-column or --site."
            )
        scores = case.attack(spec, case.dataset.records[rows], last_round)
        clients = case.view(spec.view, last_round or case.run.last_round).clients
        return checked(spec, scores, (len(rows), len(clients)))

    def call(self, case: RunCase, spec: SourceAttack) -> Floats:
        """It sets no threshold, so the calibration records are spared."""
        return scores_by_row(case, spec, *(role for role in CANDIDATES if role != "calibrate"))

    def judge(self, case: RunCase, spec: SourceAttack, answer: Floats) -> list[SourceDocument]:
        rows = case.rows("evaluate", member=True)
        figures = judge_sources(case, spec, answer[rows], rows, case.run.last_round)
        return [SourceDocument(**common_fields(case, [spec], rows), sia=figures)]


BUILT_IN["source"] = Source()
