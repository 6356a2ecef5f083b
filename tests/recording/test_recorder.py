import errno
import json
from pathlib import Path

import pytest
import torch

from cia_cli import Recorder
from cia_cli.base import files
from cia_cli.runs.reader import Run
from tests.recording.loop import SITES, federate
from tests.user_models import wide

MODEL_BYTES = sum(each.nbytes for each in wide().state_dict().values())


def test_it_stores_the_rounds_and_changes_nothing():
    recorded, drawn = federate(Recorder("run"), rounds=2), torch.rand(1)
    torch.testing.assert_close(
        federate(rounds=2).state_dict(), recorded.state_dict(), rtol=0, atol=0
    )
    assert torch.rand(1) == drawn
    first, last = Run.open(Path("run")).rounds()
    assert (last.participants, last.updates[0].count) == (SITES, 100)
    torch.testing.assert_close(last.result(), recorded.state_dict(), rtol=0, atol=0)
    # The loop overwrote the tensors that it had handed in.
    assert not torch.equal(first.start()["0.weight"], first.result()["0.weight"])
    assert Path("run").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("models", [2.5, 4.5, 9.5, 14.5])
def test_it_keeps_to_its_budget_and_keeps_the_final_model(monkeypatch, models):
    budget, sizes, write = models * MODEL_BYTES, [], files.write_atomically

    def measuring(path, content):
        write(path, content)
        sizes.append(sum(each.stat().st_size for each in Path("run").rglob("*.safetensors")))

    monkeypatch.setattr("cia_cli.runs.stored.write_atomically", measuring)
    final = federate(Recorder("run", budget_gb=budget / 1e9), rounds=6)
    run = Run.open(Path("run"))
    torch.testing.assert_close(run.rounds()[-1].result(), final.state_dict())
    assert max(sizes) <= budget or models < 3
    assert sum(each.stat().st_size for each in Path("run").rglob("*.safetensors")) <= budget
    assert (run.has_all_rounds, len(run.rounds()[-1].updates)) == (models > 14, 3 * (models > 9))
    assert not run.has_all_updates


def test_full_disk_stops_no_training_and_is_written_down(monkeypatch, caplog):
    write = files.write_atomically

    def full_in_round_2(path, content):
        if path.parent.name == "0002" and path.stem == "result":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr("cia_cli.runs.stored.write_atomically", full_in_round_2)
    federate(Recorder("run"), rounds=3)
    run = Run.open(Path("run"))
    assert [round.number for round in run.rounds()] == [1, 3]
    assert run.manifest.recording.problems[0].startswith("Round 2 is not recorded")
    assert "No space left" in caplog.text
    assert not Path("run/rounds/0002").exists()


def test_misuse_and_an_unusable_folder_raise_nothing():
    Path("file").touch()
    nowhere = Recorder("file/run")
    federate(nowhere, rounds=1)
    assert (nowhere.folder, len(nowhere.problems)) == (None, 1)

    with Recorder("run") as recorder:
        recorder.add_update("early", wide())
        recorder.start_round(wide())
        recorder.add_update("a", "nonsense")
        recorder.add_update("b", {"0.weight": torch.ones(1)})
        recorder.add_update("c", wide())
        recorder.add_update("c", wide())
        recorder.end_round(wide(), accuracy=57)
        recorder.start_round(None)
    assert len(recorder.problems) == 7
    assert (
        "final model is not audited"
        in json.loads(Path("run/manifest.json").read_text())["recording"]["problems"][-1]
    )
    assert [update.client for update in Run.open(Path("run")).rounds()[0].updates] == ["c"]


def test_rounds_after_closing_are_recorded_too():
    recorder = Recorder("run")
    federate(recorder, rounds=1)
    federate(recorder, rounds=2)
    assert (Run.open(Path("run")).manifest.rounds, recorder.problems) == (3, [])


def test_taken_folder_is_left_alone(cia):
    federate(Recorder("runs/mine"), rounds=1)
    federate(second := Recorder("runs/mine"), rounds=2)
    assert second.folder == Path("runs/mine-2").absolute()
    assert [(e["data"], e["rounds"]) for e in cia.json("runs")["runs"]] == [
        ("recorded", 2),
        ("recorded", 1),
    ]
    assert "cannot go on with it" in cia.refusal("fl", "train", "--resume", "--out", "mine")
