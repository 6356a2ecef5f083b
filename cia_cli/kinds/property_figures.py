"""Scores a property attack against what the target's batches held."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.federation.plan import Plan
from cia_cli.federation.scenario import ATTACKER, TARGET, Scenario
from cia_cli.kinds.streaming import Conclusions
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.participant import (
    EpochFigures,
    Holder,
    PropertyFigures,
    RoundScore,
    TellingWord,
)
from cia_cli.schema.manifest import Metrics
from cia_cli.sources.case import TrainingCase
from cia_cli.stats.intervals import TAIL, auc

_FOLLOWS_THE_LABEL = 0.3
_MANY, _FAINT = 6, 0.7
_WORDS, _BLOCKS = 12, 10


@dataclass(frozen=True)
class PropertyJudge:
    plan: Plan
    scenario: Scenario

    @classmethod
    def of(cls, case: TrainingCase) -> "PropertyJudge":
        assert case.plan is not None
        plan = case.plan()
        assert plan.scenario is not None
        return cls(plan, plan.scenario)

    def present(self, rounds: Ints) -> Flags:
        return np.array([self._took_part(n) and self.scenario.present(n) for n in rounds.tolist()])

    def figures(
        self, method: str, concluded: Conclusions, metrics: Mapping[int, Metrics]
    ) -> PropertyFigures:
        scenario, options = self.scenario, self.plan.profile.scenario
        scores, present = concluded.scores(), self.present(concluded.rounds)
        ranks = self.plan.dataset.content_rank
        own, theirs = ranks[self._rows(ATTACKER)], ranks[self._rows(TARGET)]
        return PropertyFigures(
            method=method,
            name=self.plan.profile.data.property,
            auc=_auc(scores, present),
            label_only_auc=_auc(self._from_labels(concluded.rounds), present),
            correlation=correlation(scenario.has_property, scenario.labels),
            mean_score=self.mean_score(scores),
            fraction=options.fraction,
            active=options.active,
            shuffled=options.shuffle,
            attacker=self._holder(ATTACKER),
            target=self._holder(TARGET),
            shared_records=int(np.isin(theirs, own).sum()),
            by_epoch=self.by_epoch(concluded, metrics),
            words=self._telling_words(concluded.word_weights),
            scores=self.timeline(concluded),
        )

    def timeline(self, concluded: Conclusions) -> list[RoundScore]:
        rounds = concluded.rounds
        rows = zip(rounds, concluded.scores(), self.present(rounds), strict=True)
        return [RoundScore(round=n, score=score, present=bool(p)) for n, score, p in rows]

    def by_epoch(
        self, concluded: Conclusions, metrics: Mapping[int, Metrics]
    ) -> list[EpochFigures]:
        profile, present = self.plan.profile, self.present(concluded.rounds)
        passes = 1 if profile.federation.protocol == "sgd" else profile.training.local_epochs
        drawn = passes * self.scenario.size * profile.federation.fraction
        return [
            EpochFigures(
                round=number,
                epoch=number * drawn / len(self._rows(TARGET)),
                auc=_auc(concluded.scores(number), present[concluded.rounds <= number]),
                test_accuracy=metrics[number].test_accuracy,
            )
            for number in concluded.checkpoints
        ]

    @staticmethod
    def mean_score(scores: Floats) -> Figure:
        """Neighbouring rounds share a model, so the interval is from the means of blocks."""
        blocks = [block.mean() for block in np.array_split(scores, min(_BLOCKS, len(scores)))]
        value = float(scores.mean())
        reach = stats.t.isf(TAIL, len(blocks) - 1) * stats.sem(blocks) if len(blocks) > 1 else 1
        low, high = max(value - reach, 0), min(value + reach, 1)
        return Figure(value=value, low=min(low, value), high=max(high, value))

    def warnings(self, figures: PropertyFigures) -> Iterator[str]:
        if abs(figures.correlation) >= _FOLLOWS_THE_LABEL:
            yield (
                f"The property follows the label, with a correlation of {figures.correlation:.2f}. "
                "The attack may see only the classes, which the model is meant to learn. "
                "--set scenario.match_labels=true takes that out."
            )
        if figures.shared_records:
            yield (
                f"The attacker holds copies of {figures.shared_records:,} of the target's "
                f"{figures.target.records:,} records, which may overstate the leak."
            )
        if len(self.plan.schedule[0]) >= _MANY and figures.auc and figures.auc.low < _FAINT:
            yield (
                "Among this many participants the attack rests on a dense layer with about as many "
                "rows as a round has records. Do not take a low figure for safety."
            )
        if figures.auc is None:
            yield "The target never has the property, so there is no AUC. Read the mean score."

    def _took_part(self, number: int) -> bool:
        return self.scenario.clients[TARGET] in self.plan.schedule[number - 1]

    def _rows(self, place: int) -> Ints:
        return self.scenario.holdings[self.scenario.clients[place]]

    def _holder(self, place: int) -> Holder:
        flags = self.scenario.has_property[self._rows(place)]
        client = self.scenario.clients[place]
        return Holder(client=client, records=len(flags), with_property=int(flags.sum()))

    def _from_labels(self, rounds: Ints) -> Floats:
        """Each batch's likelihood ratio, by how the classes go with the property in all data."""
        scenario = self.scenario
        having, lacking = (
            np.bincount(scenario.labels[side], minlength=len(self.plan.dataset.group_names)) + 0.5
            for side in (scenario.has_property, ~scenario.has_property)
        )
        ratios = np.log(having / having.sum()) - np.log(lacking / lacking.sum())
        batches = (scenario.rows(number, scenario.clients[TARGET]) for number in rounds.tolist())
        counts = [np.bincount(scenario.labels[rows], minlength=len(ratios)) for rows in batches]
        return np.where([self._took_part(n) for n in rounds], np.array(counts) @ ratios, -np.inf)

    def _telling_words(self, weights: Floats | None) -> list[TellingWord]:
        if weights is None:
            return []
        words = self.plan.dataset.words or [f"row {row}" for row in range(len(weights))]
        best = [row for row in np.argsort(-weights)[:_WORDS] if weights[row] > 0]
        return [TellingWord(word=words[row], weight=weights[row]) for row in best]


def correlation(has_property: Flags, labels: Ints) -> float:
    table = stats.contingency.crosstab(has_property, labels).count
    if table.shape == (2, 2):
        return float(np.corrcoef(has_property, labels)[0, 1])
    return float(stats.contingency.association(table, method="cramer"))


def _auc(scores: Floats, present: Flags) -> Figure | None:
    return auc(scores[present], scores[~present]) if 0 < present.sum() < len(present) else None
