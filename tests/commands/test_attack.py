import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from cia_cli.base.progress import silent
from cia_cli.plugin import ChainAttack, MembershipAttack, Options, SourceAttack
from cia_cli.sources.opening import open_case
from tests.samples import noisy_table, save, snapshot

ABOUT = {"version": "1", "summary": "A test.", "paper": "None"}


def read_scores(path="scores.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def attack(cia, memorised_run):
    return lambda *arguments: cia.json("attack", *arguments, "--run", memorised_run)


def test_every_figure_follows_from_the_scores_file(attack, memorised_run):
    document = attack("chain", "--mia", "grad", "--fpr", 0.1, "--scores", "scores.csv")
    rows = read_scores()
    member, flagged = (np.array([row[key] == "1" for row in rows]) for key in ("member", "flagged"))
    right = np.array([row["owner"] == row["guess"] != "" for row in rows])
    expected = {
        ("mia", "auc"): roc_auc_score(member, [float(row["score"]) for row in rows]),
        ("mia", "precision"): member[flagged].mean(),
        ("mia", "tpr"): flagged[member].mean(),
        ("mia", "fpr"): flagged[~member].mean(),
        ("sia", "accuracy"): right[member].mean(),
        ("chain", "accuracy"): right[flagged].mean(),
        ("chain", "recall"): (right & flagged)[member].mean(),
        ("chain", "accuracy_without_non_members"): right[flagged & member].mean(),
    }
    for (section, name), value in expected.items():
        figure = document[section][name]
        assert figure["value"] == pytest.approx(value), name
        assert figure["low"] < figure["value"] <= figure["high"], name
    assert (document["view"], document["fpr_target"]) == ("server", 0.1)
    assert document["member_share"] == member.mean()
    assert document["counts"] == {
        "members": 300,
        "non_members": 400,
        "calibration": 400,
        "clients": 4,
    }
    assert document["plugins"][0]["side_data"][0] == {"name": "known_members", "records": 240}

    labels = pq.read_table(memorised_run.parent / "data.parquet")["label"].to_pylist()
    assert all(labels[int(row["record"])] == int(row["label"]) for row in rows)
    assert all((row["owner"] == "") == (row["member"] == "0") for row in rows)


def test_several_rates_give_the_first_on_top_and_all_as_points(attack):
    both = attack("chain", "--mia", "loss", "--fpr", 0.2, "--fpr", 0.05)
    second = attack("chain", "--mia", "loss", "--fpr", 0.05)
    assert [point["fpr_target"] for point in both["points"]] == [0.2, 0.05]
    assert both["points"][0] == {key: both[key] for key in ("fpr_target", "mia", "chain")}
    assert both["points"][1] == second["points"][0]


def test_chain_agrees_with_its_two_parts(attack):
    chain = attack("chain", "--mia", "loss")
    assert chain["fpr_target"] == 0.1
    assert chain["mia"] == attack("mia", "--method", "loss")["mia"]
    assert chain["sia"] == attack("sia", "--no-curve")["sia"]


def test_oracle_makes_the_chain_as_good_as_the_source_attack(attack):
    document = attack("chain", "--mia", "oracle", "--prior", 0.01)
    assert document["mia"]["precision"] == {"value": 1, "low": 1, "high": 1}
    assert (
        document["chain"]["accuracy"] == document["chain"]["recall"] == document["sia"]["accuracy"]
    )


def test_prior_restates_precision_and_accuracy_beside_the_share(attack):
    plain, rare = (attack("chain", "--mia", "grad", *more) for more in ([], ["--prior", 0.01]))
    tpr, fpr = (plain["mia"][name]["value"] for name in ("tpr", "fpr"))
    assert (rare["member_share"], rare["evaluated_member_share"]) == (0.01, plain["member_share"])
    assert rare["mia"]["precision"]["value"] == pytest.approx(tpr / (tpr + 99 * fpr))
    assert rare["chain"]["accuracy"]["value"] == pytest.approx(
        plain["chain"]["recall"]["value"] / (tpr + 99 * fpr)
    )


def test_source_headline_is_the_last_round_and_the_curve_has_each(attack):
    sia = attack("sia", "--scores", "scores.csv")["sia"]
    assert [point["round"] for point in sia["by_round"]] == list(range(1, 13))
    assert sia["accuracy"] == sia["by_round"][-1]["accuracy"] != sia["by_round"][0]["accuracy"]
    assert attack("sia", "--round", 1)["sia"]["accuracy"] == sia["by_round"][0]["accuracy"]
    assert (
        np.mean([row["owner"] == row["guess"] for row in read_scores()]) == sia["accuracy"]["value"]
    )


def test_tables_in_a_pipe_are_plain_and_give_the_controls(cia, memorised_run):
    output = cia.ok("attack", "chain", "--mia", "grad", "--run", memorised_run).stdout
    assert output.isascii()
    assert "\x1b" not in output
    for words in ("Precision", "Recall", "From the label alone", "Chance", "42.9% of candidates"):
        assert words in output


def test_names_stay_text_in_tables_and_spreadsheets(cia, tmp_path):
    sites = pa.array(["=1+1", '[/red]Zoë, "x"', "plain"] * 134)[:400]
    source = save(noisy_table().append_column("site", sites), tmp_path / "[bold].parquet")
    out = "runs/[red]x:smile:"
    trained = cia.ok(
        "fl", "train", "--data", source, "--client-column", "site", "--out", out, "--rounds", 2
    )
    assert f"--run '{out}'" in trained.stdout
    assert "[red]x:smile:  [bold].parquet" in cia.ok("runs").stdout
    cia.ok("attack", "chain", "--mia", "loss", "--scores", "scores.csv")
    assert {row["owner"] for row in read_scores()} == {"", "'=1+1", '[/red]Zoë, "x"', "plain"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((["--fpr", rate], ["between 0 and 1"]) for rate in (0, 1, -0.1, 5, "nan")),
        (["--fpr", 0.1, "--fpr", 0.001], ["at least 999 calibration", "there are 60"]),
        (["--prior", 1], ["--prior", "between 0 and 1"]),
        (["--mia", "gard"], ["Did you mean 'grad'", "oracle"]),
        (["--sia", "los"], ["Unknown source attack", "Did you mean 'loss'"]),
        (["--round", 4], ["round 4", "1 to 3"]),
        (["--set", "shadows.cuont=2"], ["Did you mean 'shadows.count'"]),
        (["--set", "membership.prediction.hidden=0"], ["membership.prediction.hidden"]),
        (["--set", "federation.alpha=2"], ["fixed when the run was trained"]),
        (["--scores", "nowhere/scores.csv"], ["does not exist"]),
        (["--scores", "data.parquet"], ["not a file of scores"]),
    ],
)
def test_bad_input_is_refused_before_any_work(cia, run, tmp_path, arguments, words):
    before = snapshot(tmp_path)
    message = cia.refusal("attack", "chain", "--mia", "prediction", "--run", run, *arguments)
    assert all(word in message for word in words), message
    assert snapshot(tmp_path) == before


def test_plugin_cache_is_not_reused_for_other_options_seed_version_or_inputs(cia, run, install):
    class Scaled(Options):
        scale: float = 1

    calls, inputs = [], [0]

    def code(context, candidates, options):
        def compute():
            calls.append(options)
            return np.zeros(len(candidates))

        return context.cached(inputs, compute)

    def calls_after(*more):
        cia.ok("attack", "mia", "--method", "mine", "--run", run, *more)
        return len(calls)

    install(MembershipAttack(name="mine", code=code, options=Scaled, **ABOUT))
    assert [calls_after(), calls_after()] == [1, 1]
    assert calls_after("--set", "membership.mine.scale=2") == 2
    assert calls_after("--set", "attack.seed=1") == 3
    assert calls_after("--fpr", 0.2) == 3
    inputs.append(1)
    assert calls_after() == 4
    install(MembershipAttack(name="mine", code=code, options=Scaled, **ABOUT | {"version": "2"}))
    assert calls_after() == 5


def test_plugin_cache_is_not_reused_for_another_round(cia, run, install):
    def code(context, candidates, options):
        scores = np.zeros((len(candidates), 3))
        scores[:, len(context.view.rounds) - 1] = 1
        return context.cached("the same", lambda: scores)

    install(SourceAttack(name="mine", code=code, **ABOUT))
    curve = cia.json("attack", "sia", "--method", "mine", "--run", run)["sia"]["by_round"]
    assert sum(point["accuracy"]["value"] for point in curve) == pytest.approx(1)


def test_prior_without_a_false_positive_says_how_to_read_it(cia, memorised_run, install):
    truth = open_case(memorised_run, None, None, silent)
    members = set(truth.dataset.records[truth.rows("evaluate", member=True)].inputs[:, 0].tolist())

    def code(context, candidates, options):
        return [first in members for first in candidates.inputs[:, 0].tolist()]

    install(MembershipAttack(name="perfect", code=code, decision=0.5, **ABOUT))
    command = ["attack", "mia", "--run", memorised_run, "--prior", 0.01, "--method"]
    assert "low end" in cia.ok(*command, "perfect").stdout
    assert "low end" not in cia.ok(*command, "loss").stdout


@pytest.mark.parametrize("field", [{"view": "sever"}, {"grants": ("everything",)}])
def test_spec_with_an_unknown_view_or_grant_is_refused(field):
    with pytest.raises(ValueError, match="not among"):
        MembershipAttack(name="mine", code=print, **field, **ABOUT)


@pytest.mark.parametrize(
    ("kind", "flag", "code", "words"),
    [
        (MembershipAttack, "--mia", lambda _, records, __: np.full(len(records), np.nan), "NaN"),
        (MembershipAttack, "--mia", lambda *_: np.zeros(3), "shape (3,)"),
        (MembershipAttack, "--mia", "no_such_module:score", "cannot load"),
        (SourceAttack, "--sia", lambda _, records, __: np.zeros((len(records), 2)), "shape"),
        (ChainAttack, "--method", lambda evidence, _: evidence.flagged * 99, "does not exist"),
    ],
)
def test_faulty_plugin_is_named_and_gives_no_figure(cia, run, install, kind, flag, code, words):
    install(kind(name="faulty", code=code, **ABOUT))
    result = cia("attack", "chain", "--mia", "oracle", "--run", run, flag, "faulty")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "'faulty'" in result.stderr
    assert words in result.stderr
