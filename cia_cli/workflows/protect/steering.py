"""What to try next. It follows from the finished trials alone, so a search can stop anywhere.

First each defence's strength is found by halving its range, under the recipe that suits it. Then
Optuna varies the strength and the recipe together, for the defence that leads. The last trials
train the leader again, since the best of many is likely to have been lucky.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from scipy.stats import rankdata

from cia_cli.schema.documents.protect import SearchTrial
from cia_cli.workflows.protect.aims import Aims
from cia_cli.workflows.protect.choice import leader, nearest, standings
from cia_cli.workflows.protect.space import PARTS, Family, Point, rounded

# Shares of the trials: for the first defence's strength, for each other's, and for repeats.
_FOR_FIRST, _FOR_OTHERS, _FOR_REPEATS = 0.35, 0.08, 0.17
_HALVINGS_TO_PROVE = 6
# With so few trials, Optuna would spend them on strengths that the halving has ruled out.
_REACH = 2


@dataclass(frozen=True)
class Proposal:
    family: Family
    point: Point
    is_repeat: bool = False


@dataclass(frozen=True)
class Steering:
    families: Sequence[Family]
    aims: Aims
    undefended: SearchTrial
    trials: Sequence[SearchTrial]
    planned: int

    def proposals(self, at_once: int = 1) -> Iterator[Proposal]:
        """As many as are taken, of which `at_once` are made side by side."""
        table = standings(self.trials, self.aims)
        best = leader(table, self.aims) or nearest(table)
        ahead = next(
            (each for each in self.families if best and each.name == best.first.defence), None
        )
        repeats_due = self.planned - len(self.trials) <= max(
            round(_FOR_REPEATS * self.planned), at_once * (at_once > 1)
        )
        if ahead and best and repeats_due:
            yield Proposal(ahead, best.first.point, is_repeat=True)
        for place, family in enumerate(self.families):
            share = _FOR_OTHERS if place else _FOR_FIRST
            if place and best and best.excess <= 0 and self._costs_nothing(best.first):
                break
            if (point := self._opening(family, max(round(share * self.planned), 1))) is not None:
                yield Proposal(family, point)
        yield from self._explored(
            ahead or self.families[0], best.first.point if ahead and best else {}
        )

    def _own(self, family: Family) -> list[SearchTrial]:
        return [each for each in self.trials if each.defence == family.name]

    def _costs_nothing(self, trial: SearchTrial) -> bool:
        own = self.undefended.metrics
        least = self.aims.merit(own) - self.aims.tolerance(own)
        return bool(own) and self.aims.merit(trial.metrics) >= least

    def _opening(self, family: Family, count: int) -> Point | None:
        own, (strongest, weakest) = self._own(family), family.ends
        if not own:
            return _proving(family, self.aims) or {family.strength: math.sqrt(strongest * weakest)}
        whole = len(family.parts)
        depths = sorted({1, math.ceil(math.sqrt(whole)), whole} - {t.point[PARTS] for t in own})
        if depths and len(own) < count:
            return {family.strength: own[0].point[family.strength], PARTS: depths[0]}
        if len(own) >= count + (whole > 1):
            return None
        best = max(own, key=lambda each: (self.aims.merit(each.metrics), -each.point[PARTS]))
        parts = best.point[PARTS]
        for trial in (each for each in own if each.point[PARTS] == parts):
            if trial.excess is not None and abs(trial.excess) < self.aims.error:
                return None  # A trial cannot place the limit more exactly.
            # Where the defence costs nothing, a stronger one may give a guarantee for free.
            if trial.state == "above" or (trial.excess is not None and self._costs_nothing(trial)):
                weakest = trial.point[family.strength]
            else:
                strongest = trial.point[family.strength]
        is_found = abs(math.log(weakest / strongest)) < math.log(1.3)
        return None if is_found else {family.strength: math.sqrt(strongest * weakest), PARTS: parts}

    def _explored(self, family: Family, leading: Point) -> Iterator[Proposal]:
        own = self._own(family)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.GPSampler(seed=len(self.trials), n_startup_trials=2)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        # By rank, so that one wild training does not flatten the differences among the others.
        ranks = rankdata([self.aims.merit(each.metrics) for each in own])
        for trial, rank, excess in zip(own, ranks, _excesses(family, own), strict=True):
            done = optuna.create_trial(
                params=trial.point,
                distributions=dict(family.spans),
                value=rank,
                constraints={"excess": excess},
            )
            study.add_trial(done)
        while True:
            with warnings.catch_warnings(action="ignore"):
                point = study.ask(dict(family.spans)).params
            if near := leading.get(family.strength):
                point[family.strength] = np.clip(
                    point[family.strength], near / _REACH, near * _REACH
                )
            yield Proposal(family, point)


def _proving(family: Family, aims: Aims) -> Point | None:
    """The weakest strength whose guarantee alone meets the limits, if there is one."""
    strong, weak = family.ends

    def proves(strength: float) -> bool:
        return aims.is_proved_by(family.guarantee_at(strength))

    if not proves(strong):
        return None
    if proves(weak):
        return {family.strength: weak}
    for _ in range(_HALVINGS_TO_PROVE):
        middle = rounded(math.sqrt(strong * weak))
        strong, weak = (middle, weak) if proves(middle) else (strong, middle)
    return {family.strength: strong}


def _excesses(family: Family, trials: Sequence[SearchTrial]) -> list[float]:
    """A trial that was not attacked is taken to leak as those of a like strength do."""

    def place(trial: SearchTrial) -> float:
        return math.log(trial.point[family.strength])

    known = sorted((place(each), each.excess) for each in trials if each.excess is not None)
    places, values = zip(*known or [(0, 0)], strict=True)
    likely = (float(np.interp(place(each), places, values)) for each in trials)
    pairs = zip(trials, likely, strict=True)
    # Far above the limit, a figure only says that it is above.
    return [min(guess if each.excess is None else each.excess, 1) for each, guess in pairs]
