"""Attribute inference: a member's hidden value, from the rest of its row.

1. Guess the value from the other columns, by a model of the attacker's own records: the baseline.
2. Put each value into the row in turn, and score that by a membership attack.
3. Add the scores to the baseline's log-probabilities, with a weight that is learnt on members that
   the attacker knows. The highest sum names the value.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.hashing import derive_seed
from cia_cli.base.progress import track
from cia_cli.core.truth import Role
from cia_cli.data.variants import Variants
from cia_cli.kinds.base import common_fields
from cia_cli.kinds.membership import Attackers, by_value
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.recovery import AttributeDocument, AttributeFigures
from cia_cli.schema.specs import ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.chance import chance_of_gap
from cia_cli.stats.intervals import proportion
from cia_cli.verdict.leaks import FOR_OTHERS

_MOST_ROWS, _MOST_GUESSES, _MOST_KNOWN = 1000, 6000, 2000
_MOST_FEATURES, _FEWEST_TUNING = 1000, 60
_MOST_WEIGHT, _PENALTY = 30, 0.01
_FOLDS, _TREES, _FEWEST = 3, 50, 12
_UNSEEN = 1e-3


@dataclass(frozen=True)
class AttributeSearch:
    case: RunCase
    variants: Variants

    @cached_property
    def evaluated(self) -> Ints:
        return np.concatenate([self._some("evaluate", member) for member in (True, False)])

    def guesses(self, attackers: Attackers) -> dict[ViewName, Ints]:
        """Each adversary's value for each evaluated row."""
        rows, count = np.concatenate([self.evaluated, self._tuning]), len(self.evaluated)
        true = self.variants.true[rows]
        search = cache(lambda spec: by_value(self.case, spec, self.variants, rows))
        found, task = {}, f"Trying each value of {self.variants.column}"
        for view in track(attackers, task, len(attackers), self.case.listener):
            scores, tuning = _standardised(search(attackers[view])), self._hidden(view, rows)
            tuning[:count] = False
            weight = _weight(self._baseline[tuning], scores[tuning], true[tuning])
            found[view] = (self._baseline + weight * scores)[:count].argmax(axis=1)
        return found

    def document(self, attackers: Attackers, guesses: dict[ViewName, Ints]) -> AttributeDocument:
        figures = [self._figures(view, attackers, guesses[view]) for view in attackers]
        specs = list(dict.fromkeys(attackers.values()))
        return AttributeDocument(
            **common_fields(self.case, specs, self.evaluated),
            column=self.variants.column,
            values=len(self.variants.names),
            in_ranges=self.variants.in_ranges,
            attribute=figures[-1],
            adversaries=figures,
        )

    @property
    def baseline_guesses(self) -> Ints:
        return np.asarray(self._baseline[: len(self.evaluated)].argmax(axis=1))

    def _figures(self, view: ViewName, attackers: Attackers, guesses: Ints) -> AttributeFigures:
        true, member = self.variants.true[self.evaluated], self.case.truth.member[self.evaluated]
        right, anyway = guesses == true, self.baseline_guesses == true
        inside = member & self._hidden(view, self.evaluated)
        accuracy, baseline = _share(right[inside]), _share(anyway[inside])
        # What it gets right on outsiders too, the model has learnt about everyone.
        both, units = inside | ~member, self.case.units[self.evaluated]
        chance = chance_of_gap(1.0 * right[both], member[both], units[both])
        tests = len(attackers) * max(len(self.case.profile.attack.sensitive), 1)
        return AttributeFigures(
            view=view,
            method=attackers[view].name,
            accuracy=accuracy,
            baseline=baseline,
            non_members=_share(right[~member]),
            non_member_baseline=_share(anyway[~member]),
            leak=accuracy.value > baseline.value and chance * tests <= FOR_OTHERS,
        )

    def _hidden(self, view: ViewName, rows: Ints) -> Flags:
        """A participant knows its own records, and takes them out of what it sees."""
        if view != "participant":
            return np.ones(len(rows), dtype=bool)
        return ~self.case.held_by_participant[rows]

    def _some(self, role: Role, member: bool) -> Ints:
        most = min(_MOST_ROWS, _MOST_GUESSES // len(self.variants.names))
        return self.case.rows(role, member=member)[:most]

    @cached_property
    def _tuning(self) -> Ints:
        both = np.concatenate([self._some("select", True), self._some("fit", True)])
        return both[: max(len(self.evaluated) // 8, _FEWEST_TUNING)]

    @cached_property
    def _baseline(self) -> Floats:
        """For the evaluated rows, and then those that tune the weight."""
        own, variants = self.case.rows("fit"), self.variants
        own = own[~np.isin(own, self._tuning)][:_MOST_KNOWN]
        # With one value for all, the column itself says nothing.
        blank = variants.records(np.concatenate([own, self.evaluated, self._tuning]), 0)
        inputs, labels = blank.inputs.reshape(len(blank), -1).numpy(), blank.labels.numpy()
        inputs = inputs[:, :: -(-inputs.shape[1] // _MOST_FEATURES)]
        labels = labels[:, None] == np.unique(labels) if labels.ndim == 1 else labels
        rest = np.hstack([inputs, labels.reshape(len(blank), -1)[:, :_MOST_FEATURES]]).astype(float)
        seed = derive_seed(self.case.profile.attack.seed, "attribute baseline") % 2**32
        known, unknown = np.split(rest, [len(own)])
        return _log_chances(known, variants.true[own], unknown, len(variants.names), seed)


def _standardised(scores: Floats) -> Floats:
    """Only the differences between a row's values count."""
    scores = np.nan_to_num(scores, posinf=1e30, neginf=-1e30)
    scores = scores - scores.mean(axis=1, keepdims=True)
    return np.asarray(scores / (np.median(scores.std(axis=1)) or scores.std() or 1))


def _weight(baseline: Floats, scores: Floats, true: Ints) -> float:
    def cost(weight: float) -> float:
        chances = log_softmax(baseline + weight * scores, axis=1)[np.arange(len(true)), true]
        return float(_PENALTY * weight**2 - chances.sum())

    return float(minimize_scalar(cost, bounds=(0, _MOST_WEIGHT)).x) if len(true) else 1


def _share(hits: Flags) -> Figure:
    return proportion(int(hits.sum()), max(len(hits), 1))


def _log_chances(known: Floats, values: Ints, unknown: Floats, count: int, seed: int) -> Floats:
    """Unknown rows x `count` values, by the model that predicts held-out known rows best."""

    def predicted(model: Any, rows: Ints, wanted: Floats) -> Floats:
        model = model if len(np.unique(values[rows])) > 1 else DummyClassifier()
        chances = np.full((len(wanted), count), _UNSEEN)
        model.fit(known[rows], values[rows])
        chances[:, model.classes_] += model.predict_proba(wanted)
        return np.asarray(np.log(chances / chances.sum(axis=1, keepdims=True)))

    def likelihood(model: Any) -> float:
        folds = KFold(_FOLDS).split(known)
        each = (predicted(model, a, known[b])[np.arange(len(b)), values[b]] for a, b in folds)
        return float(sum(map(np.sum, each)))

    linear = (LogisticRegression(C=c, max_iter=500) for c in (0.01, 1))
    forest = RandomForestClassifier(_TREES, min_samples_leaf=3, random_state=seed)
    models = DummyClassifier(), *(make_pipeline(StandardScaler(), each) for each in linear), forest
    best = max(models, key=likelihood) if len(known) >= _FEWEST else models[0]
    return predicted(best, np.arange(len(known)), unknown)
