import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from cia_cli import train
from cia_cli.core.stream import Round, Update, held
from cia_cli.data.sources import load_dataset
from cia_cli.runs.reader import Run
from cia_cli.runs.writer import create_run
from cia_cli.schema.profile import Profile
from cia_cli.tasks.plain import Classification
from tests.samples import QUICK, noisy_table, save, snapshot

ATTACK = ("attack", "chain", "--mia", "loss")


def edit_manifest(run, change):
    manifest = json.loads((run / "manifest.json").read_text())
    change(manifest)
    (run / "manifest.json").write_text(json.dumps(manifest))


def test_any_stream_of_rounds_reads_back_as_written(run, tmp_path):
    def model(value):
        return held({"w": torch.full((2,), float(value))})

    name = "../odd [name]"
    update = Update(name, 5, model(3), kind="gradient", stage="before_defence")
    written = [
        Round(1, model(0), model(1), (name, "unseen"), (update,)),
        Round(2, model(7), model(2), ("unseen",), ()),
    ]
    template = Run.open(run)
    with create_run(tmp_path / "new", template.manifest) as writer:
        for round in written:
            writer.append(round, template.markers[0].metrics, keep={name})
        writer.finish()

    def contents(round):
        updates = [(u.client, u.count, u.kind, u.stage, u.load()["w"][0]) for u in round.updates]
        return round.participants, round.start()["w"][0], round.result()["w"][0], updates

    assert list(map(contents, Run.open(tmp_path / "new").rounds())) == list(map(contents, written))


def test_missing_run(cia):
    assert "cia fl train" in cia.refusal(*ATTACK)
    assert "does not exist" in cia.refusal(*ATTACK, "--run", "nowhere")
    assert "no manifest.json" in cia.refusal(*ATTACK, "--run", ".")


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "crea', b"[]", b"\xff\xfe"])
def test_truncated_manifest(cia, run, content):
    (run / "manifest.json").write_bytes(content)
    assert "damaged" in cia.refusal(*ATTACK, "--run", run)


def test_newer_format_is_refused_and_left_alone(cia, run):
    (run / "manifest.json").write_text('{"format_version": 99}')
    before = snapshot(run)
    assert "Upgrade" in cia.refusal(*ATTACK, "--run", run)
    assert "Upgrade" in cia.refusal("fl", "train", "--resume", "--out", run)
    assert snapshot(run) == before


def test_changed_byte_is_caught_by_the_checksum(cia, run):
    path = run / "rounds/0003/result.safetensors"
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    assert "checksum" in cia.refusal(*ATTACK, "--run", run)


def test_missing_round(cia, run):
    shutil.rmtree(run / "rounds/0003")
    assert "rounds/0003" in cia.refusal(*ATTACK, "--run", run)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.slice(1),
        lambda table: table.take(list(range(399, -1, -1))),
        lambda table: table.set_column(0, "x0", pa.array([9.0, *table["x0"].to_pylist()[1:]])),
        lambda table: table.drop_columns("label"),
    ],
)
def test_changed_data(cia, run, data, change):
    cia.ok(*ATTACK, "--run", run)
    save(change(noisy_table()), data)
    assert "has changed since" in cia.refusal(*ATTACK, "--run", run)
    assert "has changed since" in cia.refusal("fl", "train", "--resume", "--out", run)


def test_moved_data_and_moved_run(cia, run, data, tmp_path):
    before = cia.json(*ATTACK, "--run", run)["points"]
    data.rename("elsewhere.parquet")
    run.rename("moved")
    assert "--data PATH" in cia.refusal(*ATTACK, "--run", "moved")
    assert cia.json(*ATTACK, "--run", "moved", "--data", "elsewhere.parquet")["points"] == before


def test_run_opens_after_a_plugin_in_its_profile_is_gone(cia, run):
    edit_manifest(run, lambda m: m["simulation"]["profile"]["membership"].update(gone={"x": 1}))
    assert cia.json(*ATTACK, "--run", run)["mia"]["method"] == "loss"


def test_default_is_the_newest_complete_run_and_never_an_older_one_for_a_damaged(cia, data):
    for name in ("old", "new", "unfinished"):
        train(settings=QUICK | {"data.source": str(data)}, out=f"runs/{name}")
    edit_manifest(Path("runs/unfinished"), lambda manifest: manifest.update(rounds=None))
    assert "runs/new" in cia.ok(*ATTACK).stderr
    assert cia.json(*ATTACK)["run"] == "runs/new"
    assert cia.json(*ATTACK, "--run", "old")["run"] == "runs/old"

    Path("runs/new/rounds/0001/result.safetensors").unlink()
    assert "runs/new is damaged" in cia.refusal(*ATTACK)
    assert [each["state"] for each in cia.json("runs")["runs"]] == [
        "unfinished",
        "damaged",
        "complete",
    ]


def test_fingerprint_is_the_one_that_stored_runs_hold():
    """If it changes, every stored run reports that its data has changed."""
    fingerprint = "e117eff5449b8518aeee060dd3055c7aeba572e3a1013eb1641df3b619389727"
    assert load_dataset(Profile(), Classification()).fingerprint == fingerprint
