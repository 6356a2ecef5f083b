import csv
from pathlib import Path

import pytest
from PIL import Image

from cia_cli import audit
from cia_cli.schema.profile import load_profile, training_settings
from cia_cli.workflows import sweep as sweeping
from tests.samples import noisy_table, save, snapshot

PROFILE = """
split = { test = 0.5 }
federation = { clients = 3, rounds = 2 }
training = { local_epochs = 1, batch_size = 8 }

[sweep]
seeds = [3, 4]
only = ["loss", "grad"]
grid.federation.alpha = [1, 100]

[sweep.variants]
"=plain $x^$" = {}
hidden = { defence.secure-aggregation = {} }
"""


@pytest.fixture
def command(tmp_path):
    Path("mine.toml").write_text(PROFILE)
    return [
        "sweep",
        "--profile",
        "mine.toml",
        "--data",
        save(noisy_table(), tmp_path / "d.parquet"),
    ]


def rows_of(document):
    with Path(document["csv"]).open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_cell_is_trained_as_asked_and_has_the_figures_of_its_own_audit(cia, command):
    document = cia.json(*command)
    rows = [row for row in rows_of(document) if row["attack"] == "loss"]
    assert [(row["variant"], row["federation.alpha"], row["seed"]) for row in rows] == [
        (variant, alpha, seed)
        for variant in ("'=plain $x^$", "hidden")
        for alpha in ("1", "100")
        for seed in "34"
    ]
    assert len({row["auc"] for row in rows}) == 4
    assert [(row["source_attack"], row["chain_recall"] == "") for row in rows[3:5]] == [
        ("loss", False),
        ("not tested", True),
    ]
    alone = audit(rows[1]["run"], only="loss")
    assert alone.settings["federation.alpha"] == 1
    assert float(rows[1]["tpr_high"]) == alone.adversaries[0].strongest.rates[0].tpr.high
    with Image.open(document["plot"]) as plot:
        assert len(plot.getcolors(1 << 24)) > 100


def test_an_interrupted_sweep_goes_on_without_training_again(cia, command, monkeypatch):
    command += ["--set", "sweep.seeds=[3]"]
    examine, calls = sweeping.examine, []

    def interrupt_the_third(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return examine(*arguments, **options)

    monkeypatch.setattr(sweeping, "examine", interrupt_the_third)
    assert cia(*command).exit_code == 130
    trained = {file: file.stat().st_mtime_ns for file in Path("runs").glob("**/rounds/*/*")}
    resumed, whole = cia.json(*command), cia.json(*command, "--out", "whole")
    assert trained == {file: file.stat().st_mtime_ns for file in trained} != {}
    assert [row | {"run": ""} for row in rows_of(resumed)] == [
        row | {"run": ""} for row in rows_of(whole)
    ]


def test_a_cell_that_diverges_is_marked_and_the_rest_go_on(cia, command):
    rates = [
        "sweep.seeds=[3]",
        "sweep.grid.federation.alpha=[1]",
        "sweep.grid.training.learning_rate=[1e6,0.01]",
    ]
    command += [word for each in rates for word in ("--set", each)]
    assert "diverged" in cia.ok(*command).stdout
    assert [row["state"] for row in rows_of(cia.json(*command))[:2]] == ["diverged", "audited"]
    assert cia(*command, "--set", "sweep.grid.training.learning_rate=[1e6]").exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--profile", "digits"], "no [sweep] section"),
        (["--set", "sweep.grid.federation.alpha=[1,0]"], "'federation.alpha' cannot be 0"),
        (["--set", "sweep.grid.federation.alpha=1"], "not a list"),
        (["--set", "sweep.grid.federation.rouds=[1]"], "Did you mean 'federation.rounds'"),
        (["--set", "federation.alpha=5"], "set twice"),
        (["--set", "sweep.only=['los']"], "Did you mean 'loss'"),
        (["--set", f"sweep.seeds={list(range(300))}"], "1,200 runs"),
        (["--out", "."], "is taken"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_run(cia, command, tmp_path, arguments, words):
    before = snapshot(tmp_path)
    assert words in cia.refusal(*command, *arguments)
    assert snapshot(tmp_path) == before


def test_the_shipped_sweeps_cover_the_papers_table_and_every_defence(cia):
    def plan(name):
        return [each.profile for each in sweeping._plan(name, {}, load_profile(name, {}).sweep)]

    defences = {
        each["name"] for each in cia.json("plugins")["plugins"] if each["kind"] == "defence"
    }
    assert {name for profile in plan("defences") for name in profile.defence} == defences
    assert [training_settings(profile) for profile in plan("paper-table")] == [
        training_settings(load_profile(name, {"federation.alpha": alpha, "model.name": "auto"}))
        for name in ("cifar10", "cifar10-k100")
        for alpha in (100, 1)
    ]


def test_cells_that_share_a_run_keep_their_own_attack_options(cia, command):
    variants = "sweep.variants.hidden.membership.grad.regularisation=5"
    Path("mine.toml").write_text(
        PROFILE.split("[sweep.variants]")[0] + "variants = { hidden = {}, usual = {} }"
    )
    more = [
        "--set",
        variants,
        "--set",
        "sweep.seeds=[3]",
        "--set",
        "sweep.grid.federation.alpha=[1]",
    ]
    cells = cia.json(*command, *more)["cells"]
    assert cells[0]["run"] == cells[1]["run"]
    used = [cell["findings"]["attacks"][0]["plugins"][0]["options"] for cell in cells]
    assert used == [{"regularisation": 5}, {"regularisation": 1}]
    assert "Not run, and perhaps stronger: prediction" in cia.ok(*command, *more).stdout


def test_runs_keep_the_names_that_the_first_release_gave_them():
    """Otherwise a sweep that it began would train everything again."""
    planned = sweeping.Planned({}, load_profile("defences", {}))
    assert planned.folder_in(Path()).name == "73596fb04d79"
