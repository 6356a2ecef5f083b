from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.covariance import LedoitWolf

from cia_cli import attack_mia, attack_sia, train
from cia_cli.core.stream import held
from cia_cli.runs.reader import Run
from cia_plugins.updates.evidence import learnt_weights, surprise
from cia_plugins.updates.search import without_decay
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
