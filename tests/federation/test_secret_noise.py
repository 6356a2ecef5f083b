"""Unless the user gives a seed, nobody can draw a defence's noise again."""

import json
import random
import shutil
import stat
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import cia_cli
from cia_cli.base.hashing import digest
from cia_cli.base.progress import silent
from cia_cli.federation.simulation import play
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import shipped_profiles
from cia_cli.sources.opening import open_case
from cia_cli.training import trainer
from tests.samples import CPU, flags

SMALL = {"model.name": "mlp", "federation.clients": 2, "federation.rounds": 2}
FEDAVG = SMALL | {"training.local_epochs": 1}
SGD = SMALL | {"federation.protocol": "sgd", "federation.rounds": 4}
DP_SGD = {"defence.dp-sgd.noise": 1}
NOISY = {
    "dp-sgd": FEDAVG | DP_SGD,
    "dp-sgd by batch": SGD | DP_SGD,
    "client-noise": FEDAVG | {"defence.client-noise": {}},
    "server-noise": SGD | {"defence.server-noise": {}},
}
REMOVED = "noise.secret, which has been removed"


@pytest.fixture(autouse=True)
def _repeatable_secrets():
    """Replaces the fixture of that name, so that these tests draw from the system's entropy."""


def trained(settings, profile=None):
    return Run.open(Path(cia_cli.train(profile, settings=settings).run))


def final(run):
    return digest(run.rounds()[-1].result())


def is_secret(run):
    said = run.manifest.simulation.secret_noise
    assert (run.folder / "noise.secret").exists() == said
    return said


def interrupt(run):
    shutil.rmtree(run.folder / f"rounds/{run.last_round:04d}")
    manifest = run.manifest.model_copy(update={"rounds": None})
    (run.folder / "manifest.json").write_text(manifest.model_dump_json())


@pytest.mark.parametrize("name", NOISY)
def test_two_runs_share_their_start_and_not_their_noise(name):
    first, second = trained(NOISY[name]), trained(NOISY[name])
    assert (is_secret(first), is_secret(second)) == (True, True)
    assert digest(first.rounds()[0].start()) == digest(second.rounds()[0].start())
    assert final(first) != final(second)
    # Under synchronised SGD, the Poisson samples decide which records are never drawn.
    same_members = np.array_equal(first.truth().member, second.truth().member)
    assert same_members == (name != "dp-sgd by batch")


@pytest.mark.parametrize("name", NOISY)
def test_a_given_seed_repeats_the_noise(name):
    first, second = (trained(NOISY[name] | {"seed": 0}) for _ in range(2))
    assert not is_secret(first)
    assert final(first) == final(second)


@pytest.mark.parametrize("defence", [{}, {"defence.secure-aggregation": {}}])
def test_a_run_without_noise_has_no_secret(defence):
    run = trained(FEDAVG | defence)
    assert not is_secret(run)
    assert final(run) == final(trained(FEDAVG | {"seed": 0}))


def test_no_shipped_profile_gives_a_seed():
    for name, path in shipped_profiles().items():
        tables = tomllib.loads(path.read_text("utf-8"))
        assert "seed" not in tables, name
        assert "seeds" not in tables.get("sweep", {}), name


@pytest.mark.parametrize(
    ("toml", "secret"),
    [("", True), ("seed = 0", False), ("seed = 3\nseeded_noise = false", True)],
)
def test_a_users_own_profile_can_give_the_seed(toml, secret):
    Path("mine.toml").write_text(toml)
    assert is_secret(trained(NOISY["client-noise"], "mine.toml")) == secret


def test_a_run_hands_its_seed_on_only_if_that_was_given():
    secret, undefended = trained(NOISY["dp-sgd"]), trained(FEDAVG)
    again = trained({}, secret.folder)
    assert is_secret(again)
    assert final(again) != final(secret)
    assert is_secret(trained(DP_SGD, undefended.folder))

    seeded = trained({"seed": 0}, secret.folder)
    assert not is_secret(seeded)
    assert final(trained({}, seeded.folder)) == final(seeded)


@pytest.mark.parametrize(("seeds", "secret"), [([], True), ([0], False)])
def test_a_sweeps_seeds_are_given_ones(seeds, secret):
    grid = {"sweep.seeds": seeds, "sweep.only": ["loss"], "sweep.grid.defence.dp-sgd.noise": [1]}
    (cell,) = cia_cli.sweep("digits", settings=FEDAVG | grid).cells
    assert is_secret(Run.open(Path(cell.run))) == secret


@pytest.mark.parametrize("name", NOISY)
def test_a_run_is_replayed_and_resumed_with_its_secret(name):
    run = trained(NOISY[name])
    expected = final(run)
    *_, last = play(open_case(run.folder, None, None, silent).plan(), None, silent)
    assert digest(last.result()) == expected
    interrupt(run)
    cia_cli.train(out=run.folder, resume=True)
    assert final(Run.open(run.folder)) == expected


def test_forked_workers_draw_the_same_noise(monkeypatch):
    run = trained(NOISY["dp-sgd"])
    expected = final(run)
    interrupt(run)
    monkeypatch.setattr(trainer, "_WORTH_A_FORK", 0)
    cia_cli.train(out=run.folder, resume=True, settings={"runtime.workers": 2})
    assert final(Run.open(run.folder)) == expected


def test_a_run_that_was_stopped_before_it_stored_its_secret_gets_a_new_one():
    run = trained(NOISY["dp-sgd"])
    shutil.rmtree(run.folder / "rounds")
    for name in ("noise.secret", "records.parquet"):
        (run.folder / name).unlink()
    manifest = run.manifest.model_copy(update={"rounds": None, "records": None})
    (run.folder / "manifest.json").write_text(manifest.model_dump_json())
    cia_cli.train(out=run.folder, resume=True)
    assert is_secret(Run.open(run.folder))


def test_the_secret_is_in_its_own_file_alone(cia):
    said = cia.ok("audit", *flags(NOISY["dp-sgd"]), "--only", "loss", "--out", "run", "--json")
    path = Path("run/noise.secret")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    secret = path.read_bytes()
    others = (each for each in Path("run").rglob("*") if each.is_file() and each != path)
    for content in (said.output.encode(), *(each.read_bytes() for each in others)):
        assert secret not in content
        assert secret.hex().encode() not in content


@pytest.mark.parametrize("name", ["dp-sgd", "dp-sgd by batch"])
def test_without_its_secret_a_run_is_audited_alike_and_not_resumed(cia, name):
    run = trained(NOISY[name] | {"canaries": 20})
    audit = ("audit", run.folder, "--only", "loss")
    before = cia.json(*audit)
    (run.folder / "noise.secret").unlink()
    shutil.rmtree(run.folder / "cache")
    after = cia.json(*audit)
    assert before["epsilon"] == after["epsilon"]
    assert before["attacks"][0]["mia"]["auc"] == after["attacks"][0]["mia"]["auc"]

    resume = ("fl", "train", "--resume", "--out", run.folder)
    cia.ok(*resume)
    interrupt(run)
    assert REMOVED in " ".join(cia.refusal(*resume).split())
    assert json.loads((run.folder / "manifest.json").read_text())["simulation"]["secret_noise"]


def test_without_its_secret_an_attack_that_needs_a_replay_is_skipped():
    settings = {"federation.rounds": 12, "defence.client-noise": {}, "model.name": "mlp"}
    run = trained(settings, "property")
    (run.folder / "noise.secret").unlink()
    audit = cia_cli.audit(run.folder, only=["loss", "property"])
    (skipped,) = (each for each in audit.skipped if each.name == "property-classifier")
    assert REMOVED in skipped.reason
    assert not skipped.failed


def test_a_damaged_secret_is_named(cia):
    run = trained(NOISY["dp-sgd"])
    (run.folder / "noise.secret").write_bytes(b"short")
    assert "is damaged" in " ".join(
        cia.refusal("fl", "train", "--resume", "--out", run.folder).split()
    )


def test_a_secret_fills_more_of_each_generator_than_a_seed_can():
    def draws(seed):
        with CPU.seeded(seed):
            return torch.rand(4).tolist(), np.random.rand(), random.random(), torch.initial_seed()

    *ours, number = draws(bytes(32))
    assert draws(bytes(32)) == (*ours, number)
    for other in (number, bytes(31) + b"\x01"):
        assert all(a != b for a, b in zip(ours, draws(other), strict=False))

    with CPU.seeded(bytes(32)):
        words = torch.get_rng_state().numpy().view(np.uint64)[3:627]
        noise = torch.randn(100_000)
    assert len(set(words.tolist())) == 624
    assert words.max() < 2**32
    assert (noise.mean().abs() < 0.02, (noise.std() - 1).abs() < 0.02) == (True, True)
