"""Every attack must succeed on a model that memorised, and be at chance on one that saw none."""

import shutil

import numpy as np
import pytest

from cia_cli import attack_chain, attack_mia, attack_sia, train
from cia_cli.base.progress import silent
from cia_cli.kinds.base import scores_of
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import SourceAttack
from cia_cli.sources.opening import open_case
from tests.samples import MEMORISING, noisy_table, save

SPECS = [spec for spec in installed().specs if spec.kind in ("membership", "source")]
# Those for language models and for fine-tunes have tests of their own.
SPECS = [s for s in SPECS if s.kind == "source" or not (s.labels or s.reads == "change")]
MEMBERSHIP = sorted(spec.name for spec in SPECS if spec.kind == "membership")
SOURCE = sorted(installed().of_kind(SourceAttack))


def near(figure, chance):
    """Within about three standard errors."""
    return abs(figure.value - chance) < 0.75 * (figure.high - figure.low)


def test_the_built_in_attacks_are_all_under_test():
    assert {"grad", "loss", "prediction", "lira", "rmia", "fedmia", "trajectory"} < set(MEMBERSHIP)
    assert {"loss", "fedmia", "trajectory"} <= set(SOURCE)


@pytest.mark.parametrize("method", MEMBERSHIP)
def test_membership_attack_finds_memorised_records(memorised_run, method, tmp_path):
    run = memorised_run
    if method == "fedmia":
        # Its null is the other clients, so it needs many, and records that are unlike each other.
        source = save(noisy_table(600, features=300), tmp_path / "wide.parquet")
        many = {"federation.clients": 12, "federation.rounds": 1, "training.learning_rate": 0.1}
        run = train(settings=many | {"data.source": str(source), "training.local_epochs": 10}).run
    assert attack_mia(method, run=run).mia.auc.low > 0.75


@pytest.mark.parametrize("method", ["grad", "prediction"])
def test_own_decision_is_better_than_guessing(memorised_run, method):
    document = attack_mia(method, run=memorised_run)
    assert document.fpr_target is None
    assert document.mia.precision.low > document.member_share + 0.1
    assert document.mia.tpr.low > 0.7


@pytest.mark.parametrize("method", MEMBERSHIP)
def test_membership_attack_is_at_chance_on_unseen_records(unseen_run, method):
    document = attack_mia(method, run=unseen_run, fpr=0.3)
    assert near(document.mia.auc, 0.5)
    assert near(document.mia.precision, document.member_share)


@pytest.mark.parametrize("method", SOURCE)
def test_source_attack_finds_the_owners(memorised_run, method):
    sia = attack_sia(method, run=memorised_run, curve=False).sia
    assert sia.chance == 0.25
    assert sia.accuracy.low > max(0.5, sia.label_only_accuracy.high)


@pytest.mark.parametrize("method", SOURCE)
def test_source_attack_is_at_chance_on_unseen_records(unseen_run, method):
    assert near(attack_sia(method, run=unseen_run, curve=False).sia.accuracy, 0.25)


def test_source_attack_finds_owners_that_missed_the_last_round(memorised_run):
    source = str(memorised_run.parent / "data.parquet")
    partial = {"federation.fraction": 0.25, "federation.clients": 8, "storage.keep_updates": 1}
    train(settings=MEMORISING | partial | {"data.source": source})
    # Only a quarter of the members belong to the two clients of the last round.
    assert attack_sia().sia.accuracy.low > 0.4


@pytest.mark.parametrize("method", MEMBERSHIP)
def test_chain_beats_chance_only_on_memorised_records(memorised_run, unseen_run, method):
    found, unseen = (attack_chain(method, run=run, fpr=0.3) for run in (memorised_run, unseen_run))
    chance = found.member_share * found.sia.chance
    assert found.chain.accuracy.low > 2 * chance
    assert near(unseen.chain.accuracy, chance)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.kind}-{spec.name}")
def test_order_and_batch_size_change_no_score(memorised_run, tmp_path, spec):
    def scores(name, batch_size, order):
        # A copy without the cache, so that everything is computed again.
        shutil.copytree(memorised_run, tmp_path / name, ignore=shutil.ignore_patterns("cache"))
        case = open_case(tmp_path / name, None, {"runtime.batch_size": batch_size}, silent)
        return scores_of(case, spec, case.rows("evaluate")[order], last_round=3)

    order = np.random.default_rng(0).permutation(700)
    plain, shuffled = scores("a", 256, slice(None)), scores("b", 61, order)
    assert plain.std() > 0.05
    np.testing.assert_allclose(shuffled, plain[order], rtol=1e-4, atol=1e-4)


def test_pictures_go_through_shadow_cnns(cia):
    cia.ok("fl", "train", "--rounds", 1, "--clients", 2, "--local-epochs", 3)
    few = ["--set", "shadows.count=2", "--set", "membership.prediction.steps=20"]
    document = cia.json("attack", "chain", "--mia", "prediction", *few)
    assert document["plugins"][0]["shadow_models"] == 2
    assert document["mia"]["auc"]["low"] < document["mia"]["auc"]["high"]
