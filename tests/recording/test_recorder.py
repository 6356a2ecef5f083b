import errno
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from cia_cli import Recorder
from cia_cli.base import files
from cia_cli.runs.reader import Run
from cia_cli.runs.writer import reopen_run
from tests.recording.loop import SITES, federate
from tests.threat.walk import reachable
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


def stored_bytes():
    return sum(each.stat().st_size for each in Path("run").rglob("*.safetensors"))


def wander(recorder, rounds, present=lambda number: SITES):
    """Gives the final model of a federation that takes random steps."""
    model = {"w": torch.randn(MODEL_BYTES // 4)}
    with recorder:
        for number in range(rounds):
            recorder.start_round(model)
            for site in present(number):
                recorder.add_update(site, {"w": model["w"] + torch.randn(1)})
            recorder.end_round(model := {"w": model["w"] + 1})
    return model


@pytest.mark.parametrize(
    ("models", "with_updates", "rounds"),
    [
        (2.5, {}, [9]),
        (6.5, {1: 1}, [1, 8, 9]),
        (9.5, {1: 3, 9: 1}, [1, 8, 9]),
        (20.5, {1: 3, 3: 1, 5: 3, 9: 3}, range(1, 10)),
    ],
)
def test_it_keeps_to_its_budget_with_the_final_model_and_updates_far_apart(
    monkeypatch, caplog, models, with_updates, rounds
):
    budget, sizes = models * MODEL_BYTES, []

    def measuring(draft, path):
        files.put_in_place(draft, path)
        sizes.append(stored_bytes())

    monkeypatch.setattr("cia_cli.runs.tensor_files.put_in_place", measuring)
    final, run = wander(Recorder("run", budget_gb=budget / 1e9), 9), Run.open(Path("run"))
    torch.testing.assert_close(run.rounds()[-1].result(), final)
    assert max(sizes) <= budget or models < 3
    assert stored_bytes() == sum({f.path: f.size for m in run.markers for f in m.files()}.values())
    assert stored_bytes() <= budget
    assert {r.number: len(r.updates) for r in run.rounds() if r.updates} == with_updates
    assert ([r.number for r in run.rounds()], run.has_all_updates) == (list(rounds), False)
    assert caplog.text.count("each client's first update") == 1
    assert caplog.text.count("drops whole rounds") == (not run.has_all_rounds)


def test_sites_that_take_turns_each_keep_updates():
    wander(Recorder("run", budget_gb=16.5 * MODEL_BYTES / 1e9), 32, lambda n: ["abcd"[n % 4]])
    assert {u.client for round in Run.open(Path("run")).rounds() for u in round.updates} == {
        *"abcd"
    }


def test_an_update_is_on_the_disk_and_out_of_memory_as_soon_as_it_is_added():
    with Recorder("run") as recorder:
        recorder.start_round(wide())
        for place in range(1, 4):
            recorder.add_update(place, wide())
            assert stored_bytes() >= place * MODEL_BYTES
            tensors = (each for each in reachable(recorder) if isinstance(each, torch.Tensor))
            assert sum(each.nbytes for each in tensors) == MODEL_BYTES


def test_a_crash_while_a_round_is_dropped_leaves_a_sound_run():
    wander(Recorder("run"), 4)
    with reopen_run(Path("run")) as writer:
        writer.amend_marker(3, previous=1)
    assert [round.number for round in Run.open(Path("run")).rounds()] == [1, 4]


def test_full_disk_stops_no_training_and_is_written_down(monkeypatch, caplog):
    save, calls = safetensors.torch.save_file, iter(range(100))

    def full_in_round_2(tensors, path):
        if path.parent.name == "0002" and next(calls) == len(SITES):
            raise safetensors.SafetensorError(f"I/O error (os error {errno.ENOSPC})")
        save(tensors, path)

    monkeypatch.setattr(safetensors.torch, "save_file", full_in_round_2)
    wander(Recorder("run"), 3)
    run = Run.open(Path("run"))
    assert [round.number for round in run.rounds()] == [1, 3]
    assert run.manifest.recording.problems[0].startswith("Round 2 is not recorded")
    assert "No space left" in caplog.text
    assert not Path("run/rounds/0002").exists()


def test_misuse_and_an_unusable_folder_raise_nothing():
    Path("file").touch()
    nowhere = Recorder("file/run")
    wander(nowhere, 1)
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


def test_an_update_between_two_rounds_is_not_lost_silently():
    with Recorder("run") as recorder:
        recorder.start_round(wide())
        recorder.end_round(wide())
        recorder.add_update("late", wide())
    assert "start_round has not been called" in Run.open(Path("run")).manifest.recording.problems[0]


def test_rounds_after_closing_are_recorded_too():
    recorder = Recorder("run")
    wander(recorder, 1)
    wander(recorder, 2)
    assert (Run.open(Path("run")).manifest.rounds, recorder.problems) == (3, [])


def test_taken_folder_is_left_alone(cia):
    wander(Recorder("runs/mine"), 1)
    wander(second := Recorder("runs/mine"), 2)
    assert second.folder == Path("runs/mine-2").absolute()
    assert [(e["data"], e["rounds"]) for e in cia.json("runs")["runs"]] == [
        ("recorded", 2),
        ("recorded", 1),
    ]
    assert "cannot go on with it" in cia.refusal("fl", "train", "--resume", "--out", "mine")
