"""The metrics in an audit, a comparison and a sweep, and the gates on them."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import RidgeClassifier

from cia_cli import InputError, audit
from tests.samples import QUICK, flags, noisy_table, save


def predictions(sites=("good", "poor"), rows=2400):
    """The model knows nothing of the site `poor`, and leaks nowhere."""
    rng = np.random.default_rng(0)
    site, label = np.resize(sites, rows), rng.integers(2, size=rows)
    logit = rng.normal(size=rows) + 2 * (2 * label - 1) * (site != "poor")
    member = rng.random(rows) < 0.4
    return pa.table({"member": member, "label": label, "logit": logit, "site": site})


def test_a_gate_goes_by_the_bad_end_of_the_interval_and_of_the_worst_site(cia):
    source = save(predictions(), Path("outputs.parquet"))
    first = cia.json("audit", "--predictions", source, "--client-column", "site", "--out", "run")
    accuracy, loss = first["metrics"]["accuracy"], first["metrics"]["log_loss"]
    assert accuracy["value"] == pytest.approx((0.977 + 0.5) / 2, abs=0.03)
    worst = first["worst_site_metrics"]
    assert {each["site"] for each in worst.values()} == {"poor"}
    assert worst["accuracy"]["low"] < 0.5 < worst["accuracy"]["high"]

    def gate(**limits):
        return [each.outcome for each in audit("run", **limits).gate]

    floors = {"accuracy": accuracy["low"], "site.accuracy": 0.4}
    assert gate(fail_above={"log_loss": loss["high"]}, fail_below=floors) == ["within"] * 3
    floors = {"accuracy": accuracy["value"], "site.accuracy": 0.6}
    found = gate(fail_above={"log_loss": loss["value"]}, fail_below=floors)
    assert found == ["above", "below", "below"]
    said = cia(
        "audit", "run", "--fail-below", "site.accuracy=0.6", "--fail-below", "site.accuracy=0"
    )
    assert said.exit_code == 3
    assert "Below the limit site.accuracy = 0.6: at the site poor" in said.stdout


def test_no_gate_passes_on_what_was_not_measured():
    table = predictions(["good"] * 399 + ["tiny"])
    table = table.append_column("prediction", [table["logit"].to_numpy().clip(0).astype(bool) * 1])
    source = save(table.drop_columns("logit"), Path("outputs.parquet"))
    floors = {"roc_auc": 0, "site.accuracy": 0}
    found = audit(predictions=source, settings={"data.client_column": "site"}, fail_below=floors)
    assert [name for name, each in found.metrics.items() if not each] == ["roc_auc", "log_loss"]
    assert [each.outcome for each in found.gate] == ["not judged"] * 2
    assert "under 10 held-out records at tiny" in found.gate[1].reason


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("--fail-below acuracy=0.8", "Did you mean 'accuracy'"),
        ("--fail-below r2=0.8", "Unknown metric 'r2'"),
        ("--fail-below site.log_loss=0.7", "Write --fail-above site.log_loss=0.7"),
        ("--fail-above accuracy=0.7", "Write --fail-below accuracy=0.7"),
        ("--fail-below server.tpr=0.1", "Write --fail-above server.tpr=0.1"),
        ("--fail-below accuracy=80", "between 0 and 1"),
        ("--fail-above log_loss=nan", "no number"),
    ],
)
def test_a_limit_that_does_not_suit_is_refused_and_leaves_no_run(cia, data, limit, words):
    table = save(predictions(), Path("outputs.parquet"))
    for given in (["--data", data, *flags(QUICK)], ["--predictions", table]):
        assert words in cia.refusal("audit", *given, "--out", "run", *limit.split())
        assert not Path("run").exists()


def test_an_estimators_margins_have_an_auc_and_no_log_loss():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 3))
    labels = inputs[:, 0] + rng.normal(size=600) > 0
    given = {"members": (inputs[:200], labels[:200]), "non_members": (inputs[200:], labels[200:])}
    given["estimator"] = model = RidgeClassifier().fit(*given["members"])
    with pytest.raises(InputError, match="Unknown metric 'r2'"):
        audit(**given, fail_below={"r2": 0.5}, out="run")
    found = audit(**given, settings={"shadows.count": 2}, out="run").metrics
    auc = sk.roc_auc_score(labels[200:], model.decision_function(inputs[200:]))
    assert (found["roc_auc"].value, found["log_loss"]) == (pytest.approx(auc, abs=0.03), None)


def test_a_sweep_and_a_comparison_show_them_in_the_labels_units(cia):
    table = noisy_table(300).drop_columns("label")
    table = table.append_column("label", [1000 * table["x0"].to_numpy()])
    table = table.append_column("site", [["north", "south"] * 150])
    settings = {key: value for key, value in QUICK.items() if key != "federation.clients"} | {
        "task": "regression",
        "data.client_column": "site",
        "federation.partition": "column",
        "sweep.seeds": [0, 1],
        "sweep.only": '["loss"]',
    }
    source = save(table, Path("data.parquet"))
    said = cia.ok("sweep", "--profile", "digits", "--data", source, *flags(settings), "--out", "s")
    assert "At the worst site" in said.stdout
    cells = json.loads(Path("s/sweep.json").read_text("utf-8"))["cells"]
    found = cells[0]["findings"]
    assert found["metrics"]["r2"]["value"] == pytest.approx(
        found["test_accuracy"]["value"], abs=1e-5
    )
    assert 500 < found["metrics"]["rmse"]["value"] < 1500
    row = next(csv.DictReader(Path("s/sweep.csv").read_text("utf-8").splitlines()))
    assert float(row["metrics.site.mae_high"]) == found["worst_site_metrics"]["mae"]["high"]

    runs = [Path(audit(cell["run"], only="loss", quick=True).run) for cell in cells]
    stored = json.loads((runs[1] / "audit.json").read_text("utf-8"))
    older = {key: value for key, value in stored.items() if "metrics" not in key}
    (runs[1] / "audit.json").write_text(json.dumps(older))
    compared = cia.ok("compare", *runs).stdout
    assert all(each in compared for each in ("Test R²", "worst site's rmse", "without metrics"))
