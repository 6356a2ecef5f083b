"""`--model timm:NAME`, on one of timm's tiny networks, with weights made here."""

from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from cia_cli import train
from cia_cli.models import pretrained
from cia_cli.runs.reader import Run

SHORT = {"federation.rounds": 1, "federation.clients": 2, "training.local_epochs": 1}


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit"])
def test_it_starts_from_the_published_weights_and_is_audited_without_them(cia, name, monkeypatch):
    published = timm.create_model(name).state_dict()
    save_file(published, "model.safetensors")
    monkeypatch.setattr(pretrained, "_download", lambda config: "model.safetensors")
    Path("mine.py").write_text(
        "import numpy\nlarger = lambda p: numpy.array(p.resize((32, 32)))[None] / 255"
    )
    settings = SHORT | {"model.name": f"timm:{name}", "data.preprocess": "mine.py:larger"}
    run = train(settings=settings).run
    start = Run.open(Path(run)).rounds()[0].start()
    changed = {key for key, tensor in published.items() if not torch.equal(tensor, start[key])}
    assert changed <= {"fc.weight", "fc.bias", "head.weight", "head.bias", "pos_embed"}
    Path("model.safetensors").unlink()
    cia.ok("attack", "mia", "--method", "loss", "--trust")


@pytest.mark.parametrize(
    ("name", "words"),
    [("resnet18.a1_in1", "resnet18.a1_in1k"), ("local-dir:.", "no pretrained model")],
)
def test_other_names_are_refused(cia, name, words):
    assert words in cia.refusal("fl", "train", "--model", f"timm:{name}")


def test_a_table_is_refused(cia, data):
    assert "takes pictures" in cia.refusal(
        "fl", "train", "--model", "timm:resnet18", "--data", data
    )
