from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.covariance import LedoitWolf

from benchmarks.counting import counted
from cia_cli import attack_mia, attack_sia, train
from cia_cli.base.progress import silent
from cia_cli.core.stream import held
from cia_cli.runs.reader import Run
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from cia_plugins.updates.evidence import learnt_weights, of_round, surprise
from cia_plugins.updates.likelihood import by_likelihood
from cia_plugins.updates.models import without_decay
from tests.samples import MEMORISING, QUICK


def test_surprise_is_the_residual_given_the_other_clients():
    rng = np.random.default_rng(0)
    null, values = np.split(rng.normal(size=(303, 4)) @ rng.normal(size=(4, 4)) + 5, [300])
    fitted = LedoitWolf().fit(stats.zscore(null)).covariance_
    standard = stats.zmap(values, null)
    for k in range(4):
        rest = np.arange(4) != k
        slopes = np.linalg.solve(fitted[rest][:, rest], fitted[rest, k])
        residual = standard[:, k] - standard[:, rest] @ slopes
        expected = residual / np.sqrt(fitted[k, k] - fitted[k, rest] @ slopes)
        np.testing.assert_allclose(surprise(values, null)[:, k], expected)


def test_whitening_is_stronger_than_the_plain_form(memorised_run):
    whitened, plain = (attack_mia(m, run=memorised_run) for m in ("trajectory", "trajectory-plain"))
    assert whitened.mia.auc.low > plain.mia.auc.high > plain.mia.auc.low > 0.7


def test_trajectory_with_100_clients_of_which_a_fifth_take_part(memorised_run):
    many = {"federation.clients": 100, "federation.fraction": 0.2, "federation.rounds": 6}
    train(settings=MEMORISING | many | {"data.source": str(memorised_run.parent / "data.parquet")})
    assert attack_mia("trajectory", fpr=0.01).mia.tpr.low > 0.5
    assert attack_sia("trajectory", curve=False).sia.accuracy.low > 0.8


def test_the_aggregate_of_one_client_a_round_hides_nothing(memorised_run):
    alone = {"federation.clients": 8, "federation.fraction": 0.125}
    train(settings=MEMORISING | alone | {"data.source": str(memorised_run.parent / "data.parquet")})
    server, aggregate = (
        attack_mia(name).mia.auc for name in ("trajectory", "trajectory-aggregate")
    )
    assert aggregate.value == pytest.approx(server.value, abs=0.02)
    assert aggregate.low > 0.85


def test_weight_decay_is_taken_out_of_an_update_and_other_updates_are_left_alone(data):
    settings = QUICK | {"data.source": str(data), "federation.rounds": 1}
    plain, decayed = (
        Run.open(Path(train(settings=settings | more).run)).rounds()[0]
        for more in ({}, {"defence.weight-decay.strength": 0.05})
    )

    def distance(load):
        return sum((load()[name] - w).square().sum() for name, w in plain.result().items()).sqrt()

    assert distance(without_decay(decayed.start(), decayed.result)) < 0.1 * distance(decayed.result)
    assert without_decay(plain.start(), plain.result) is plain.result


def test_weight_decay_is_found_where_most_matrices_are_frozen():
    start = {"frozen": torch.randn(90, 90), "trained": torch.randn(20, 20)}
    learnt = start | {"trained": start["trained"] + 1e-3 * torch.randn(20, 20)}
    decayed = start | {"trained": learnt["trained"] - 0.05 * start["trained"]}
    torch.testing.assert_close(without_decay(start, held(decayed))(), learnt, atol=5e-3, rtol=0)


def test_weights_go_to_the_parts_that_show_the_known_members():
    rng = np.random.default_rng(0)
    members, null = rng.normal(size=(2, 400, 3, 4))
    members[np.arange(400), 2, rng.integers(4, size=400)] += 3
    weights = learnt_weights(members, null, expected=np.array([10.0, 5, 1]))
    assert weights[2] > 4 * weights[:2].max()


def test_a_fair_z_score_counts_only_where_a_member_would_have_no_more():
    rng = np.random.default_rng(0)
    traces, z = np.exp(rng.normal(size=(6000, 1))).repeat(3, axis=1), rng.normal(size=(6000, 3))
    z[:2000, 1] += 3 * traces[:2000, 1] * rng.normal(1, 0.3, 2000)
    known = np.arange(6000) < 400
    at_any, at_each = by_likelihood(z, traces, known)
    before, after = (auc(each[400:2000], each[2000:]) for each in (z.max(axis=1), at_any))
    assert after.low > before.high
    np.testing.assert_array_equal(at_each.argmax(axis=1), z.argmax(axis=1))
    np.testing.assert_allclose(by_likelihood(z, np.ones_like(z), known)[1], z)
    chance = by_likelihood(z[2000:], traces[2000:], known[:4000])[0]
    assert auc(chance[400:2000], chance[2000:]).low < 0.5


def test_the_mixture_finds_one_view_among_many_that_their_mean_hides():
    rng = np.random.default_rng(0)
    matches, null = rng.normal(size=(900, 100, 1, 2)), np.arange(900) >= 300
    matches[np.arange(300), rng.integers(100, size=300), 0, 0] += 4.5
    found = of_round(matches, np.ones((900, 100)), null, np.ones(1)).z
    (mean, mixture), (_, elsewhere) = ([auc(z[~null], z[null]) for z in c] for c in found.T)
    assert mixture.low > 0.9 > 0.7 > mean.high
    assert elsewhere.low < 0.5 < elsewhere.high


def test_a_plot_by_round_takes_no_gradients_of_its_own(data):
    case = open_case(train(settings=QUICK | {"data.source": str(data)}).run, None, {}, silent)
    spec, records = installed().find(MembershipAttack, "trajectory"), case.records("evaluate")
    whole = case.attack(spec, records)
    with counted() as passes:
        early = case.attack(spec, records, last_round=1)
    assert passes.made == 0
    assert not np.allclose(early, whole)
