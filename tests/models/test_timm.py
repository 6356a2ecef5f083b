"""`--model timm:NAME`, on one of timm's tiny networks, with weights made here."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from cia_cli import train
from cia_cli.data.fitting import encoder_for
from cia_cli.data.table import Table
from cia_cli.models import pretrained
from cia_cli.models.finished import settings_of
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import DataOptions, load_profile
from cia_cli.tasks.catalogue import task_named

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


@pytest.mark.parametrize("as_folder", [True, False])
def test_picture_files_are_prepared_as_timm_prepares_them(as_folder):
    model = timm.create_model(name := "test_resnet.r160_in1k")
    given = {} if as_folder else {"model.name": f"timm:{name}"}
    if as_folder:
        model.pretrained_cfg |= {"input_size": (3, 24, 24), "mean": (0.1, 0.2, 0.3)}
        timm.models.save_for_hf(model, "tuned", safe_serialization=True)
    said = settings_of(Path("tuned"), given | {"model.base": "base.safetensors"})
    options = load_profile("digits", said).data
    pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    (picture := Image.fromarray(pixels)).save(file := io.BytesIO(), "PNG")
    table = Table(pa.table({"image": [file.getvalue()], "array": [[0.5, 2.0]]}), "here")

    def encoded(column, options):
        task = task_named(None)
        return encoder_for(table, [column], options, said["model.name"], task, True)(table)[0]

    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert encoded("image", options).equal(theirs(picture))
    assert encoded("array", options).tolist() == [0.5, 2.0]
    # A run that was stored without the setting keeps its pixels.
    assert encoded("image", DataOptions()).equal(torch.tensor(pixels).permute(2, 0, 1) / 255)


def test_a_table_is_refused(cia, data):
    assert "takes pictures" in cia.refusal(
        "fl", "train", "--model", "timm:resnet18", "--data", data
    )
