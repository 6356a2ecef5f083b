"""What does not change is stored once, and read back whole."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cia_cli import Recorder, train
from cia_cli.base.errors import InputError
from cia_cli.core.weights import size_in_bytes
from cia_cli.runs.reader import Run
from tests.samples import QUICK, snapshot
from tests.user_models import reference


def stored_bytes(run):
    return sum(file.stat().st_size for file in Path(run).glob("rounds/*/*.safetensors"))


def head_only(rounds=6, outputs=2, **options):
    """Whole models are sent and averaged, which moves the last digit of the frozen tensors."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, outputs)).state_dict()
    with Recorder("run", **options) as recorder:
        for _ in range(rounds):
            recorder.start_round(model)
            sent = [model | {"1.weight": torch.randn(outputs, 300)} for _ in range(3)]
            for client, local in enumerate(sent):
                recorder.add_update(client, local)
            model = {n: 0.2 * sent[0][n] + 0.7 * sent[1][n] + 0.1 * sent[2][n] for n in model}
            recorder.end_round(model)
    return model


def test_a_recording_stores_its_frozen_tensors_once_and_loaders_share_them():
    final, rounds = head_only(), Run.open(Path("run")).rounds()
    assert stored_bytes("run") < 1.25 * size_in_bytes(final)
    assert_close(rounds[-1].result(), final, rtol=1e-5, atol=0)
    assert rounds[0].start()["0.weight"] is rounds[-1].result()["0.weight"]


def test_the_base_outlives_the_round_that_wrote_it():
    final = head_only(outputs=900, budget_gb=2.02 * 4 * 362_000 / 1e9)
    run = Run.open(Path("run"))
    assert run.markers[0].number > 1
    assert_close(run.rounds()[-1].result(), final, rtol=1e-5, atol=0)


def test_a_damaged_recording_is_not_told_to_resume(cia):
    head_only(rounds=2)
    base, rounds = Path("run/rounds/0001/base.safetensors"), Run.open(Path("run")).rounds()
    base.write_bytes(base.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match=r"base\.safetensors does not match its checksum") as error:
        rounds[-1].result()
    Path("run/rounds/0002/round.json").unlink()
    for message in (str(error.value), cia.refusal("audit", "run")):
        assert "record the training again" in " ".join(message.split())
        assert "resume" not in message


def test_a_simulated_run_stores_its_frozen_tensors_once_and_resumes_to_the_same_files(data):
    settings = QUICK | {"data.source": str(data), "model.name": reference("wide")}
    for out, trained in (("head", ["2.bias"]), ("all", [])):
        train(settings=settings | {"training.train_only": trained}, out=out)
    rounds = Run.open(Path("head")).rounds()
    assert stored_bytes("head") < 1.2 * size_in_bytes(rounds[0].start()) < stored_bytes("all") / 5
    assert rounds[-1].updates[0].load().keys() == rounds[0].start().keys()
    assert not list(Path("all").rglob("base*"))

    before = snapshot(Path("head/rounds"))
    for damaged in ("0002/result.safetensors", "0001/base.safetensors"):
        Path("head/rounds", damaged).unlink()
        train(out="head", resume=True, trust=True)
        assert snapshot(Path("head/rounds")) == before
