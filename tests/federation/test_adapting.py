"""A defence changes what the user left unset, and the same command still finds the run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.federation.simulation import play
from cia_cli.plugin import Outline
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import TrainingOptions
from cia_cli.sources.opening import open_case
from cia_plugins.defences import DpSgdOptions
from cia_plugins.defences.dp_sgd import DpSgd
from tests.samples import QUICK, flags, noisy_table, save, snapshot

PRIVATE = QUICK | {"defence.dp-sgd.epsilon": 1}


def trained(profile=None, **settings):
    run = Run.open(Path(cia_cli.train(profile, settings=settings).run))
    return run, run.manifest.simulation.profile, run.manifest.defences[0].adapted


def test_what_is_unset_is_adapted_and_said_and_the_same_command_resumes(cia, data):
    command = "audit", "--profile", "digits", "--data", data, *flags(PRIVATE), "--only", "loss"
    said = cia.ok(*command, "--out", "run")
    profile = Run.open(Path("run")).manifest.simulation.profile
    assert f"training.learning_rate={profile.training.learning_rate}" in said.stderr
    assert (profile.training.momentum, profile.training.batch_size > 32) == (0, True)
    assert "no attack can pass a TPR of 2.0% at 1% FPR" in " ".join(said.stdout.split())
    bound = cia.json("report", "run")["epsilon"]
    assert (bound["canaries"], bound["tpr_cap"]) == (0, pytest.approx(0.0198, abs=3e-4))
    before = snapshot(Path("run"), "rounds/**/*")
    Path("run/rounds/0003/round.json").unlink()
    again = "fl", "train", *command[1:-2], "--resume", "--out", "run"
    assert "training.batch_size" in cia.refusal(*again, "--batch-size", 32)
    cia.ok(*again)
    assert snapshot(Path("run"), "rounds/**/*") == before


def test_the_users_settings_and_file_are_kept_and_the_clip_makes_up_for_their_rate(data):
    Path("mine.toml").write_text("[training]\nlearning_rate = 5\n")
    settings = PRIVATE | {"data.source": str(data), "training.batch_size": 8}
    _, profile, adapted = trained("mine.toml", **settings)
    assert (profile.training.learning_rate, profile.training.batch_size) == (5, 8)
    assert (adapted, profile.defence["dp-sgd"]["clip"] < 0.1) == ({"defence.dp-sgd.clip": None}, 1)


def test_a_runs_recipe_is_adapted_unless_it_was_made_for_the_defence(run):
    private, profile, adapted = trained(run, **{"defence.dp-sgd": {}})
    assert adapted["training.learning_rate"] == 0.03
    _, repeated, adapted = trained(private.folder, seed=1)
    assert (repeated.training, adapted) == (profile.training, {})


def test_a_sweep_keeps_its_own_settings_and_finds_its_adapted_run_again(cia, data):
    Path("mine.toml").write_text(
        "training.batch_size = 8\n[sweep]\nonly = ['loss']\ngrid.defence.dp-sgd.epsilon = [1]"
    )
    command = "sweep", "--profile", "mine.toml", *flags(QUICK), "--set", f"data.source={data}"
    (first,), (second,) = (cia.json(*command)["cells"] for _ in range(2))
    training = Run.open(Path(first["run"])).manifest.simulation.profile.training
    assert (training.batch_size, training.momentum) == (8, 0)
    assert first["findings"]["test_accuracy"] == second["findings"]["test_accuracy"]
    assert first["run"] == second["run"]


def test_a_run_of_version_1_is_played_again_with_its_own_noise(data, monkeypatch):
    old, noise = DpSgd(DpSgdOptions(epsilon=1)).as_of("1"), DpSgd.noise
    with monkeypatch.context() as before:
        before.setattr(DpSgd, "noise", lambda self, work: noise(old, work))
        run, _, _ = trained(**PRIVATE, **{"data.source": str(data)})
    stored = json.loads((path := run.folder / "manifest.json").read_text())

    def distance(version):
        stored["defences"][0]["version"] = version
        path.write_text(json.dumps(stored))
        *_, last = play(open_case(run.folder, None, None, silent).plan(), None, silent)
        return (last.result()["output.weight"] - run.rounds()[-1].result()["output.weight"]).norm()

    assert distance("1") == 0 < distance("2")


def test_the_cap_is_for_the_person_with_the_most_rows():
    table = noisy_table().append_column("patient", [np.arange(400) // 4])
    given = {
        "data.source": str(save(table, Path("people.parquet"))),
        "data.group_column": "patient",
    }
    guarantee = trained(**PRIVATE, **given)[0].manifest.defences[0].guarantee
    # One Gaussian at epsilon 1 has a mu of 0.268, and four rows have four times that.
    assert (guarantee.cap_rows, guarantee.tpr_cap) == (4, pytest.approx(0.104, abs=0.004))


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
@pytest.mark.parametrize("given", [{}, {"training.momentum": 0.8}, {"training.learning_rate": 3}])
def test_the_noise_that_the_weights_gather_stays_bearable_at_the_least_epsilon(
    data, protocol, given
):
    settings = {"data.source": str(data), "defence.dp-sgd.epsilon": 0.05, "model.name": "narrow"}
    run, _, _ = trained(
        **settings, **given, **{"federation.protocol": protocol, "federation.rounds": 4}
    )
    first, last = run.rounds()[0].start(), run.rounds()[-1].result()
    # He's deviation for these layers is about 0.17.
    assert 0.01 < (last["dense2.weight"] - first["dense2.weight"]).std() < 0.17


def test_a_pretrained_model_keeps_short_steps():
    def adapted(layers=2, **training):
        sizes = {"a": 250, "b": 250}
        start = {f"{n}.weight": torch.full((8, 384), 0.03) for n in range(layers)}
        options = TrainingOptions(batch_size=16, local_epochs=1, **training)
        outline = Outline(options, sizes, [("a", "b")] * 3, False, start=start, pretrained=True)
        wanted = DpSgd(DpSgdOptions(epsilon=1)).adapt(outline, lambda key: True)
        return wanted["training.batch_size"], wanted["training.learning_rate"]

    assert adapted(optimiser="adamw", learning_rate=5e-5) == (64, 5e-4)
    # The noise limits Adam's rate too, unless only a head trains.
    assert adapted(optimiser="adamw", learning_rate=2e-3) == (64, 4e-3)
    assert adapted(1, optimiser="adamw", learning_rate=2e-3) == (64, 2e-2)
    assert adapted(learning_rate=0.001) == (64, 0.001)
    assert adapted(learning_rate=0.1)[1] < 0.01


def test_steps_are_short_where_the_rate_has_no_rounds_to_fall_over():
    def rate(rounds):
        start = {"weight": torch.zeros(10, 64)}
        outline = Outline(TrainingOptions(), {"a": 5000}, [("a",)] * rounds, False, start=start)
        # So little noise sets the rate no limit of its own.
        wanted = DpSgd(DpSgdOptions(noise=0.1)).adapt(outline, lambda key: True)
        return wanted["training.learning_rate"]

    assert (rate(1), rate(2), rate(6)) == (0.5, 1, 2.5)
