"""A file of weights shows neither what trained it, nor how it was fed, nor where it began."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import cia_cli
from tests.handover import sources
from tests.handover.recordings import Loop, dense, linear

X, Y = sources.blobs(2400)
MEMBERS, TENTH = 400, {"model.tpr": 0.1}
CHEAP = {"shadows.count": 2}


@pytest.fixture(scope="module")
def memorised():
    return sources.fitted(dense, X[:MEMBERS], Y[:MEMBERS], 150, rate=0.01, smoothing=0.1)


def audited(model, inputs=X, labels=Y, members=MEMBERS, factory=dense, **more):
    more = {"only": "loss", "vouch": "model,no-base"} | more
    return cia_cli.audit(**sources.weights(model, factory, inputs, labels, members), **more)


def unmet(result):
    return {each.name: each for each in result.unmet("model")}


def test_an_honest_user_passes_with_what_the_first_audit_asks_for():
    model = sources.fitted(linear, X[:1200], Y[:1200], 4, decay=0.01)
    how = {"only": (), "skip": "prediction", "fail_above": TENTH, "settings": CHEAP}
    first = audited(model, members=1200, factory=linear, vouch=(), **how)
    asked = unmet(first)
    assert (first.gate[0].outcome, list(asked)) == ("not judged", ["model", "members", "view"])
    assert "--accuracy" in asked["model"].remedy
    vouch, right = [asked["members"].vouch, asked["view"].vouch], first.test_accuracy.value

    def again(accuracy):
        how["settings"] = CHEAP | {"records.accuracy": accuracy}
        return cia_cli.audit(first.run, vouch=vouch, **how)

    assert again(round(right, 2)).gate[0].outcome == "within"
    # Another checkpoint, or a small slip in the inputs, changes the accuracy by about this much.
    assert list(unmet(again(round(right + 0.015, 3)))) == ["model"]


def test_whoever_has_the_weights_has_the_outputs(memorised):
    result = audited(memorised, only="loss,outputs")
    found = {trial.method: trial.found for trial in result.widest.tried}
    assert found["loss"] < 0.1 < 0.8 < found["outputs"]


def test_a_quick_audit_leaves_power_open(memorised):
    result = audited(memorised, only=(), quick=True, fail_above={"model.tpr": 1})
    assert (result.gate[0].outcome, list(unmet(result))) == ("not judged", ["power"])


def test_a_report_is_of_the_last_audit_and_wrong_members_are_not_none_found(memorised):
    how = {"only": (), "settings": CHEAP | {"membership.prediction.steps": 1}, "out": "run"}
    wrong = audited(memorised, X[MEMBERS:1400], Y[MEMBERS:1400], 300, **how)
    assert (wrong.verdict, wrong.severity, list(unmet(wrong))) == (
        "no evidence",
        "unknown",
        ["members"],
    )
    cia_cli.audit("run", **sources.records(dense, X, Y, MEMBERS), only="outputs")
    assert cia_cli.report("run", out="signed.html").verdict == "leak"
    assert "Verdict: leak found" in Path("run/report.html").read_text("utf-8")


def test_non_members_from_another_source_raise_no_leak(memorised):
    inputs = X[MEMBERS:] * np.where(np.arange(2000) < 500, 1, 0.4)[:, None].astype(np.float32)
    result = audited(memorised, inputs, Y[MEMBERS:], 500)
    assert (result.verdict, result.severity, result.widest.withheld) == (
        "not tested",
        "unknown",
        True,
    )
    assert unmet(result)["non-members"].status == "failed"


def test_non_members_that_were_cleaned_of_hard_cases_differ_in_source():
    model = sources.fitted(linear, X[:800], Y[:800], 4)
    outputs = sources.logits(model, X)
    margins = outputs[np.arange(len(Y)), Y] - outputs.mean(axis=1)
    rows = np.r_[:800, 800 + np.flatnonzero(margins[800:] > np.quantile(margins, 0.4))]
    settings = {"records.accuracy": sources.accuracy(model, X[rows[800:]], Y[rows[800:]])}
    assert audited(model, X[rows], Y[rows], 800, linear, settings=settings).blind.sets_differ


def test_records_from_elsewhere_are_not_judged_and_members_among_like_ones_are(memorised):
    def judged(inputs, labels):
        np.savez("asked.npz", x=inputs, y=labels)
        return audited(memorised, records="asked.npz", only="outputs").unknown

    inputs, labels = sources.blobs(60, seed=1)
    for count in (60, 1):
        unknown = judged(0.3 * inputs[:count], labels[:count])
        assert {record.verdict for record in unknown.records} == {"not judged"}
    like = judged(np.r_[X[:30], inputs], np.r_[Y[:30], labels])
    assert (like.unlike, 25 <= like.flagged <= 33) == (0, True)


def test_the_example_plugin_brings_a_source_and_a_check(cia):
    loop, folder = Loop(data=(X, Y), rounds=2), Path("published")
    rounds = loop.play()
    folder.mkdir()
    for step, model in zip(
        (0, 50, 100), (rounds[0][0], *(each[2] for each in rounds)), strict=True
    ):
        save_file(model, folder / f"step-{step}.safetensors")
    rows = np.flatnonzero((Y != 9) | (np.arange(len(Y)) >= 450))[:1200]
    given = sources.records(dense, X[rows], Y[rows], int((rows < 450).sum()))
    plugin = shutil.copy(Path(__file__).parents[2] / "examples/checkpoints.py", ".")
    flags = [word for key, value in given.items() for word in (f"--{key.replace('_', '-')}", value)]
    result = cia.json("audit", folder, "--plugin", plugin, *flags, "--quick", "--out", "run")
    assert result["settings"]["recorded from"] == "a folder of checkpoints"
    assert result["adversaries"][2]["strongest"]["auc"]["low"] > 0.8
    causes = {each["cause"]: each["adversaries"] for each in result["premises"]}
    assert causes["whoever has the model has its checkpoints too"] == ["model"]
    assert causes["1 of the classes have no member that was scored"] == ["model", "aggregate"]


def test_a_few_hard_people_among_the_members_do_not_stop_the_audit(memorised):
    wrong = MEMBERS + np.flatnonzero(
        sources.logits(memorised, X[MEMBERS:]).argmax(1) != Y[MEMBERS:]
    )
    person = np.repeat(np.r_[wrong[:10], 2000:2115], 20)
    inputs = X[person] + np.random.default_rng(0).normal(0, 0.01, (len(person), 64)).astype("f")
    given = sources.weights(memorised, dense, inputs, Y[person], 500, who=person)
    result = cia_cli.audit(**given, only="loss", settings={"data.group_column": "who"})
    assert result.train_accuracy.high + 0.02 < result.test_accuracy.low
    assert [each.status for each in result.premises if each.name == "members"] == ["open"]
