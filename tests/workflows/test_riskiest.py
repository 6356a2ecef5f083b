"""`--riskiest`: every member, by its row in the user's file."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.data.origins import training_origins
from cia_cli.schema.profile import DataOptions
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from tests.samples import noisy_table, png, save

EXPOSED = [3, 500, 2222]


def ranking():
    return list(csv.DictReader(Path("r.csv").read_text("utf-8").splitlines()))


def predictions():
    """Members and others in turn. Only three members get a surer answer than anyone else."""
    rng = np.random.default_rng(0)
    member, label, sure = np.arange(2400) % 3 != 1, rng.integers(2, size=2400), rng.random(2400)
    sure = 0.4 + 0.5 * sure
    sure[EXPOSED] = 0.999, 0.99, 0.98
    one = np.where(label, sure, 1 - sure)
    table = pa.table({"member": member, "label": label, "p_0": 1 - one, "p_1": one})
    pyarrow.csv.write_csv(table, "=p.csv")
    return np.flatnonzero(member).tolist()


def test_all_members_of_a_table_are_ranked_by_their_rows_even_in_a_quick_audit(cia):
    members = predictions()
    flags = "--predictions", "=p.csv", "--quick", "--only", "loss", "--out", "run"
    said = cia.ok("audit", *flags, "--riskiest", "r.csv").stdout
    lines = ranking()
    rows, chances = [int(e["row"]) for e in lines], np.array([float(e["p_value"]) for e in lines])

    assert (rows[:3], sorted(rows)) == (EXPOSED, members)
    assert {(e["file"], e["adversary"], e["attack"]) for e in lines} == {
        ("'=p.csv", "model", "loss")
    }
    assert (np.diff([float(each["score"]) for each in lines]) <= 0).all()
    assert (np.diff(chances) >= 0).all()
    assert 0.4 < np.median(chances) < 0.6
    assert "Of all 1,600 members" in said
    assert not any("r.csv" in Path("run", n).read_text() for n in ("audit.json", "report.html"))


def recalled(context, candidates, options):
    """Finds the members that it was told of, and no other."""
    noise = candidates.hashes.view(np.uint8)[::16] / 256
    return np.isin(candidates.hashes, context.known_members.hashes) + noise


def test_members_that_the_attack_was_told_of_do_not_stand_out(run, install):
    outputs = installed().find(MembershipAttack, "outputs")
    install(replace(outputs, name="recall", code=f"{__name__}:recalled"))
    found = cia_cli.audit(run, only="recall", riskiest="r.csv").riskiest
    lines, truth = ranking(), open_case(run, None, {}, silent).truth

    assert len(truth.rows("fit", member=True)) > 20
    assert sorted(int(each["row"]) for each in lines) == np.flatnonzero(truth.member).tolist()
    assert max(float(each["score"]) for each in lines) < 1
    assert found.flagged < 3 * found.fpr_target * found.members


def test_members_in_several_files_are_named_by_file_and_row(run):
    table = noisy_table(60, seed=1)
    save(table[:25], Path("members/train-a.parquet"))
    save(table[25:], Path("members/train-b.parquet"))
    save(noisy_table(80, seed=2), Path("others.parquet"))
    settings = {"records.members": "members", "records.non_members": "others.parquet"}
    cia_cli.audit(run, only="loss", riskiest="r.csv", settings=settings)
    case = open_case(run, None, settings, silent)
    losses = case.signals.losses(case.rounds[-1].result(), case.dataset.records[:60])
    firsts = {"train-a.parquet": 0, "train-b.parquet": 25}

    assert [firsts[e["file"]] + int(e["row"]) for e in ranking()] == np.argsort(losses).tolist()


def test_a_picture_is_named_by_its_path():
    names = ["train/cat/z.png", "train/dog/Zoë.png"]
    for path in (Path("pets", name) for name in [*names, "test/cat/a.png"]):
        path.parent.mkdir(parents=True)
        path.write_bytes(png(np.zeros((4, 4), np.uint8)))
    assert training_origins("pets", DataOptions(), 2) == list(enumerate(names))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["data.parquet"], "is not a ranking"),
        (["missing/r.csv"], "does not exist"),
        (["r.csv", "--records", "data.parquet", "--scores", "./r.csv"], "its own path"),
        (["r.csv", "--only", "embedding-words"], "can rank all the members"),
    ],
)
def test_a_ranking_that_cannot_be_written_is_refused_before_any_work(cia, data, flags, words):
    before = data.read_bytes()
    assert words in cia.refusal("audit", "--data", data, "--out", "run", "--riskiest", *flags)
    assert (data.read_bytes(), Path("run").exists()) == (before, False)
