"""`--model timm:NAME`, on one of timm's tiny networks, with weights made here."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from cia_cli import train
from cia_cli.base.progress import silent
from cia_cli.data.fitting import encoder_for
from cia_cli.data.table import Table
from cia_cli.models import pretrained
from cia_cli.runs.reader import Run
from cia_cli.sources.fine_tune import open_weights
from cia_cli.sources.opening import open_case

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
def test_picture_files_are_prepared_as_timm_prepares_them(as_folder, monkeypatch):
    monkeypatch.setattr("cia_cli.sources.fidelity.require_some_skill", lambda task, fit, _: fit)
    monkeypatch.setattr("cia_cli.sources.fidelity.members_fit_worse", lambda *_, **__: ())
    monkeypatch.setattr(pretrained, "_download", lambda config: "absent.safetensors")
    model = timm.create_model(name := "test_resnet.r160_in1k", num_classes=2)
    model.pretrained_cfg |= {"input_size": (3, 32, 32)} | (
        {"mean": (0.1,) * 3} if as_folder else {}
    )
    timm.models.save_for_hf(model, "tuned", safe_serialization=True)
    rows = []
    for pixels in np.random.default_rng(0).integers(256, size=(80, 20, 28, 3), dtype=np.uint8):
        (picture := Image.fromarray(pixels)).save(file := io.BytesIO(), "PNG")
        rows.append({"image": file.getvalue(), "label": len(rows) % 2})
    given = {} if as_folder else {"model.name": f"timm:{name}", "data.size": 32}
    for side, part in (("members", rows[:30]), ("non_members", rows[30:])):
        pq.write_table(pa.Table.from_pylist(part), f"{side}.parquet")
        given[f"records.{side}"] = f"{side}.parquet"
    case = open_weights(
        "tuned" if as_folder else "tuned/model.safetensors", None, "run", given, silent
    )

    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    assert case.dataset.records.inputs[-1].equal(theirs)
    arrays = Table(pa.table({"x": [[0.5, 2.0]]}), "arrays")
    encode = encoder_for(arrays, ["x"], case.profile.data, f"timm:{name}", case.task, True)
    assert encode(arrays).tolist() == [[0.5, 2.0]]
    assert open_case("run", None, {}, silent).dataset.records.inputs[-1].equal(theirs)
    # As a run has it that was stored before there was such a setting.
    stored = json.loads(Path("run/attached.json").read_text())
    del stored["data"]["transform"]
    Path("run/attached.json").write_text(json.dumps(stored))
    assert open_case("run", None, {}, silent).dataset.records.inputs.min() >= 0


def test_a_table_is_refused(cia, data):
    assert "takes pictures" in cia.refusal(
        "fl", "train", "--model", "timm:resnet18", "--data", data
    )
