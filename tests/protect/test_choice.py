"""The rules of the choice and of the next trial, on figures that are made up."""

import math
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.defences import Guarantee
from cia_cli.schema.documents.protect import SearchTrial
from cia_cli.schema.metrics import METRICS
from cia_cli.stats import resolution
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.thresholds import Threshold
from cia_cli.verdict.limits import Limit
from cia_cli.workflows.protect.aims import Aims
from cia_cli.workflows.protect.choice import leader, nearest, standings
from cia_cli.workflows.protect.space import PARTS
from cia_cli.workflows.protect.steering import Steering

AIMS = Aims((Limit.named("server.tpr", 0.1),), (), METRICS["accuracy"], {})


def trial(name, accuracy, excess, cap=None, strength=1, **more):
    figure = Figure(value=accuracy, low=accuracy - 0.04, high=accuracy + 0.04)
    return SearchTrial(
        **{"number": 1, "defence": "noise", "state": "above" if excess > 0 else "within"} | more,
        settings={"strength": strength, "name": name},
        metrics={"accuracy": figure, "log_loss": figure},
        excess=excess,
        guarantee=cap and Guarantee(epsilon=3, delta=1e-5, tpr_cap=cap),
    )


def chosen(*trials, aims=AIMS):
    best = leader(standings(trials, aims), aims)
    return best and best.first.settings["name"]


def test_a_guarantee_wins_unless_it_costs_quality():
    plain, leaking = trial("plain", 0.9, -0.1), trial("leaking", 0.99, 0.1, cap=0.05)
    assert chosen(plain, leaking, trial("proved", 0.885, -0.1, cap=0.08)) == "proved"
    assert chosen(plain, leaking, trial("proved", 0.87, -0.1, cap=0.08)) == "plain"
    assert chosen(trial("loose", 0.9, 0, cap=0.9), trial("tight", 0.89, 0, cap=0.3)) == "tight"


def test_a_lucky_trial_is_undone_by_its_repeat():
    lucky, safe = trial("lucky", 0.9, -0.02), trial("safe", 0.8, -0.1)
    assert chosen(lucky, safe) == "lucky"
    assert chosen(lucky, safe, trial("lucky", 0.9, 0.1)) == "safe"
    assert chosen(lucky, safe, trial("lucky", 0.9, -1, state="failed")) == "safe"


def test_a_trial_that_is_barely_above_is_confirmed_only_in_place_of_a_far_worse_one():
    aims = Aims(AIMS.on_leak, (), AIMS.metric, {}, error=0.1)
    above = [trial("barely", 0.9, 0.02), trial("further", 0.93, 0.08), trial("far", 0.99, 0.2)]
    assert chosen(*above, trial("safe", 0.5, -0.3), aims=aims) == "barely"
    assert chosen(*above, trial("safe", 0.85, -0.3), aims=aims) == "safe"


def test_a_weak_defence_that_looks_safe_by_chance_is_judged_with_its_neighbours():
    trials = [trial("proved", 0.4, -0.36, strength=4, state="proved")]
    trials += [trial("strong", 0.84, -0.05, strength=30), trial("middle", 0.88, 0.1, strength=90)]
    trials += [trial("lucky", 0.9, -0.02, strength=200), trial("weak", 0.9, 0.25, strength=400)]
    assert chosen(*trials) == "lucky"
    assert chosen(*trials, aims=Aims(AIMS.on_leak, (), AIMS.metric, {}, error=0.09)) == "strong"


def test_less_is_better_for_a_loss_and_nothing_is_chosen_above_the_limit():
    by_loss = Aims(AIMS.on_leak, (), METRICS["log_loss"], {})
    assert chosen(trial("high", 0.9, 0), trial("low", 0.5, 0), aims=by_loss) == "low"
    above = [trial("far", 0.9, 2), trial("near", 0.5, 0.3)]
    assert chosen(*above) is None
    assert nearest(standings(above, AIMS)).first == above[1]


@pytest.mark.parametrize(
    ("limits", "is_proved"),
    [
        ({"server.tpr": 0.1, "epsilon": 3}, True),
        ({"server.tpr": 0.05}, False),
        ({"server.tpr": 0.1, "server.auc": 0.9}, False),
        ({"server.auc": 0.96}, True),
        ({"epsilon": 2}, False),
    ],
)
def test_a_guarantee_proves_only_the_limits_that_it_caps(limits, is_proved):
    aims = Aims(tuple(Limit.named(*each) for each in limits.items()), (), AIMS.metric, {})
    assert aims.is_proved_by(Guarantee(epsilon=3, delta=1e-5, tpr_cap=0.06)) == is_proved
    assert not aims.is_proved_by(None)


def test_the_search_ends_near_the_best_setting_of_a_known_landscape():
    """The leak passes the limit above a strength of 40, and the best rate is 2."""
    spans = {
        "weak": FloatDistribution(1, 1000, log=True),
        "rate": FloatDistribution(0.3, 3, log=True),
    }
    family = SimpleNamespace(name="noise", strength="weak", ends=(1, 1000), parts={"": 1})
    family.spans, family.guarantee_at = spans | {PARTS: IntDistribution(1, 1)}, lambda _: None
    trials, undefended = [], trial("undefended", 1, 3)
    while len(trials) < 12:
        (next_one,) = islice(Steering([family], AIMS, undefended, trials, 12).proposals(), 1)
        point = {key: float(n) for key, n in ({"rate": 1, PARTS: 1} | next_one.point).items()}
        accuracy = 0.5 + math.log(point["weak"]) / 15 - math.log(point["rate"] / 2) ** 2 / 5
        trials.append(trial(str(point), accuracy, math.log(point["weak"] / 40) / 5, point=point))
    best = leader(standings(trials, AIMS), AIMS)
    assert 25 < best.first.point["weak"] <= 40
    at_the_usual_rate = 0.5 + math.log(40) / 15 - math.log(2) ** 2 / 5
    assert best.merit > at_the_usual_rate + 0.03
    assert len(best.trials) == 3


def test_the_forecast_of_an_interval_agrees_with_audits_of_normal_scores():
    rng, tprs, aucs = np.random.default_rng(1), [], []
    for _ in range(300):
        members, others = rng.normal(size=200) + 0.3, rng.normal(size=400)
        tprs.append(Threshold.calibrated(others, 0.01).measure(members, share).high)
        aucs.append(auc(members, others).high)
    forecast = resolution.tpr_upper_end(200, 400, 0.01, 0.3, 0.9)
    assert forecast == pytest.approx(np.quantile(tprs, 0.9), abs=0.01)
    forecast = resolution.auc_upper_end(200, 400, 0.3, 0.9)
    assert forecast == pytest.approx(np.quantile(aucs, 0.9), abs=0.01)
    assert resolution.distance_of_auc(0.584) == pytest.approx(0.3, abs=0.005)
