"""Which of the trials to confirm. It reads nothing but their figures."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from cia_cli.schema.documents.protect import SearchTrial
from cia_cli.workflows.protect.aims import Aims

# In standard errors of the quality.
_FAR_BETTER = 5
# In standard errors of a trial's distance: an excess that is no chance.
_CLEARLY = 4
# How far a recipe's true distance lies from that of others at the same strength.
_OFF_THE_LINE = 0.06


@dataclass(frozen=True)
class Standing:
    """The trials of one setting. A single one may have been lucky, so they are averaged."""

    trials: Sequence[SearchTrial]
    merit: float
    excess: float

    @property
    def first(self) -> SearchTrial:
        return self.trials[0]

    @property
    def cap(self) -> float:
        """The TPR that no attack can pass. It is above 1 where there is no guarantee at all."""
        guarantee = self.first.guarantee
        return math.inf if guarantee is None else round(guarantee.tpr_cap or 1, 2)


def standings(trials: Sequence[SearchTrial], aims: Aims) -> list[Standing]:
    """Of the settings that were attacked, and have never failed."""
    alike: dict[str, list[SearchTrial]] = {}
    for trial in trials:
        alike.setdefault(json.dumps(trial.settings, sort_keys=True), []).append(trial)
    found = []
    for own in alike.values():
        excesses = [each.excess for each in own if each.excess is not None]
        if excesses and all(each.state != "failed" for each in own):
            merit = mean(aims.merit(each.metrics) for each in own)
            found.append(Standing(own, merit, _steadied(own[0], excesses, trials, aims.error)))
    return found


def _steadied(
    own: SearchTrial, excesses: Sequence[float], trials: Sequence[SearchTrial], error: float
) -> float:
    """Their mean, drawn towards what the defence's other trials show at that strength.

    On few records, two trials differ more by chance than by their settings. The leak is taken to
    grow with the logarithm of the defence's weakness, from nothing where its guarantee is enough.
    """
    alike = [t for t in trials if t.defence == own.defence and t.excess is not None]
    proved = next((each for each in alike if each.state == "proved"), None)
    if not (proved and error and own.state != "proved" and mean(excesses) < _CLEARLY * error):
        return mean(excesses)

    def weakness(trial: SearchTrial) -> float:
        return abs(math.log(trial.strength / proved.strength))

    # Even where nothing leaks, the highest of several attacks shows about one standard error.
    nothing = (proved.excess or 0) + error
    near = (t for t in alike if t.state != "proved" and (t.excess or 0) < _CLEARLY * error)
    points = [(weakness(each), (each.excess or 0) - nothing) for each in near]
    slope = sum(x * y for x, y in points) / (sum(x * x for x, _ in points) or 1)
    weight = (error / _OFF_THE_LINE) ** 2
    return (sum(excesses) + weight * (nothing + slope * weakness(own))) / (len(excesses) + weight)


def leader(among: Sequence[Standing], aims: Aims) -> Standing | None:
    """The best that is within the limits, or one as good with a stronger guarantee.

    One that may be above by chance alone comes first if it is far better. Its confirmation decides.
    """
    least = least_merit(among, aims)
    as_good = [each for each in among if each.excess <= 0 and each.merit >= least]
    if not (best := min(as_good, key=lambda each: (each.cap, -each.merit), default=None)):
        return None
    far_better = best.merit + _FAR_BETTER * aims.tolerance(best.first.metrics)
    doubtful = [each for each in among if each.excess <= aims.error and each.merit > far_better]
    return nearest(doubtful) or best


def least_merit(among: Sequence[Standing], aims: Aims) -> float:
    """A trial with less could not be chosen."""
    within = (each for each in among if each.excess <= 0)
    best = max(within, key=lambda each: each.merit, default=None)
    return best.merit - aims.tolerance(best.first.metrics) if best else -math.inf


def nearest(among: Sequence[Standing]) -> Standing | None:
    return min(among, key=lambda each: each.excess, default=None)
