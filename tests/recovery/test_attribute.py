"""A hidden column, and records that come without labels."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.data.variants import Variants
from cia_cli.sources.opening import open_case
from tests.samples import load_data, noisy_table, save

VALUES = ["=1+1", "[red]b", "<i>c", "d"]
SETTINGS = {"split.members": 200, "split.test": 300, "federation.clients": 3}
SETTINGS |= {"federation.rounds": 2, "federation.partition": "iid"}


def table(rows=800, seed=0):
    """Nothing predicts `hidden`, and `sign` follows from another column."""
    numbers = noisy_table(rows, seed, features=12)
    hidden = np.random.default_rng(seed + 9).choice(VALUES, rows)
    sign = numbers["x5"].to_numpy() > 0
    return numbers.append_column("hidden", pa.array(hidden)).append_column("sign", pa.array(sign))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden")
    source = {"data.source": str(save(table(), folder / "table.parquet"))}
    return Path(cia_cli.train(settings=SETTINGS | source, out=folder / "run").run)


def test_each_adversary_is_measured_and_only_the_sheet_holds_values(cia, trained):
    found = cia.json("attack", "attribute", "--column", "hidden", "--run", trained, "--save", "out")
    server, (model, *rounds) = found["attribute"], found["adversaries"]

    assert server == rounds[-1]
    assert server["accuracy"]["low"] > 0.7
    assert [each["leak"] for each in rounds] == [True] * 3
    assert model["accuracy"]["high"] < server["accuracy"]["low"]
    for each in (server[key] for key in ("baseline", "non_members")):
        assert each["low"] < 0.25 < each["high"]
    assert not [value for value in VALUES[:3] if value in str(found)]
    rows = [
        row
        for row in csv.DictReader(Path(found["sheet"]).read_text().splitlines())
        if row["member"] == "1"
    ]
    assert np.mean([row["true"] == row["server"] for row in rows]) == server["accuracy"]["value"]
    assert {row["true"] for row in rows} == {"'=1+1", *VALUES[1:]}


def test_what_the_other_columns_tell_is_no_leak(trained):
    found = cia_cli.attack_attribute("sign", method="loss", run=trained).attribute
    assert (found.baseline.low > 0.85, found.leak) == (True, False)


def test_it_is_at_the_baseline_on_records_that_never_trained(trained):
    sides = {"records.members": 1, "records.non_members": 2}
    given = {key: str(save(table(300, n), Path(f"{n}.parquet"))) for key, n in sides.items()}
    found = cia_cli.attack_attribute("hidden", method="trajectory", run=trained, settings=given)
    assert found.attribute.accuracy.low < 0.25 < found.attribute.accuracy.high
    assert not found.attribute.leak


def test_an_audit_infers_sensitive_columns_and_missing_labels(cia, trained):
    run, case = shutil.copytree(trained, "run"), open_case(trained, None, None, silent)
    members = pq.read_table(trained.parent / "table.parquet").take(
        case.rows("evaluate", member=True)
    )
    save(pa.concat_tables([members[:30], table(60, 5)]).drop(["label"]), Path("asked.parquet"))
    flags = "--sensitive", "hidden", "--records", "asked.parquet", "--only", "trajectory"
    said = " ".join(cia.ok("audit", run, *flags, "--scores", "mine.csv").stdout.split())

    assert "its hidden is recovered for" in said
    assert "attribute hidden" in cia.json("report", run)["adversaries"][-1]["shown_by"]
    page = Path(run, "report.html").read_text("utf-8")
    assert ("Hidden column: hidden" in page, "[red]b" in page) == (True, False)
    rows = list(csv.DictReader(Path("mine.csv").read_text().splitlines()))
    pairs = zip(rows[:30], members["label"].to_pylist(), strict=False)
    assert sum(row["label"] == str(label) for row, label in pairs) >= 20
    assert sum(row["verdict"] == "member" for row in rows[30:]) <= 3
    unasked = cia.json("audit", run, *flags[2:])["unknown"]
    assert "label" not in unasked["records"][0]
    assert "label" not in Path(unasked["file"]).read_text()


@pytest.mark.parametrize("column", ["hidden", "sign", "gappy", "label"])
def test_the_variant_with_a_rows_own_value_is_that_row(column):
    gappy = pa.array([1.5, None, 7] * 20)
    dataset = load_data(save(table(60).append_column("gappy", gappy), Path("table.parquet")))
    variants, rows = Variants.of(dataset, column), np.arange(60)
    every = variants.every(rows)
    assert np.array_equal(every.hashes[variants.true * 60 + rows], dataset.records.hashes)
    assert len(set(every.hashes)) == 60 * len(variants.names)


def test_many_numbers_become_ten_ranges():
    dataset = load_data(save(table(200), Path("table.parquet")))
    variants = Variants.of(dataset, "x0")
    assert (variants.in_ranges, np.bincount(variants.true).tolist()) == (True, [20] * 10)
    tried = variants.every(np.arange(1)).inputs[:, 0]
    nearest = (dataset.records.inputs[:, :1] - tried).abs().argmin(dim=1)
    assert (nearest - torch.from_numpy(variants.true)).abs().max() <= 1


def test_a_column_that_cannot_be_tried_is_refused_before_any_training(cia, trained):
    source = trained.parent / "table.parquet"
    assert "Did you mean 'hidden'" in cia.refusal("audit", "--data", source, "--sensitive", "hiden")
    assert not Path("runs").exists()
    Path("taken").mkdir()
    Path("taken/mine.txt").touch()
    attack = "attack", "attribute", "--column", "hidden", "--run", trained
    assert "Choose another --save" in cia.refusal(*attack, "--save", "taken")
