"""Classifiers from the hub, and users' models that take several tensors."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import cia_cli
from cia_cli.base.errors import NotApplicableError
from cia_cli.core.records import Records
from cia_cli.core.task import called
from cia_cli.models.architecture import build
from cia_cli.signals import outputs
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.checks import voids_privacy
from cia_cli.sources.opening import open_case
from tests import hub_models
from tests.hub_models import texts
from tests.samples import save


def opened(settings):
    run = cia_cli.train(settings={"federation.rounds": 1} | settings).run
    case = open_case(run, None, None, lambda event: None)
    return case, build(case.architecture, case.rounds[-1].result(), case.runtime)


@pytest.mark.parametrize("make", [hub_models.bert, hub_models.gpt])
def test_a_text_is_classified_as_it_would_be_alone(make, tmp_path):
    source = str(save(table := texts(200), Path("texts.parquet")))
    case, network = opened({"model.name": make(tmp_path / "model"), "data.source": source})
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    plain.load_state_dict(network.state_dict())
    alone = (hub_models.tokenizer()(t, return_tensors="pt") for t in table["text"].to_pylist()[:9])
    records, tensors = case.dataset.records[:9], trained_tensors(network)

    expected = torch.cat([plain(**each).logits for each in alone]).double()
    assert torch.allclose(outputs.logits(network, records, case.runtime), expected, atol=1e-5)
    assert Pass(network, tensors, records[:3]).by_rule == list(tensors)


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 8, "model.lora.targets": "all-linear"}])
def test_the_server_finds_the_members_of_a_text_classifier(lora, tmp_path):
    source = str(save(texts(500), Path("texts.parquet")))
    settings = {"model.name": hub_models.bert(tmp_path / "bert"), "data.source": source}
    settings |= {"split.members": 80, "federation.rounds": 2} | lora
    server = cia_cli.audit(settings=settings, only="trajectory").adversaries[-1]

    assert server.strongest.auc.low > 0.6
    assert server.control.outcome == "found"


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 8}])
def test_dp_sgd_takes_a_model_with_dropout_on_texts_of_many_lengths(lora, tmp_path):
    """The one long text makes its batch wider, which is no sign that records are mixed."""
    rows = [*(f"{word} {word}" for word in hub_models.WORDS[:99]), " ".join(hub_models.WORDS[:14])]
    source = save(pa.table({"text": rows, "label": [0, 1] * 50}), Path("texts.parquet"))
    settings = {"model.name": hub_models.bert(tmp_path / "bert"), "data.source": str(source)}
    settings |= {"data.inputs": ["text"], "defence.dp-sgd": {}, "federation.clients": 2}
    case, _ = opened(settings | lora)
    records = case.dataset.records[torch.tensor([*range(12), 99, 12, 13, 14])]
    assert voids_privacy(case.architecture, case.rounds[-1].result(), records, case.runtime) is None
    assert case.defences[0].guarantee.epsilon <= 8


def test_pictures_of_any_size_get_the_models_own_processor(tmp_path):
    rng, files = np.random.default_rng(0), []
    pictures = [
        Image.fromarray(rng.integers(0, 255, (20 + n % 5, 24, 3), np.uint8)) for n in range(99)
    ]
    for picture in pictures:
        picture.save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    source = save(pa.table({"image": files, "label": [0, 1, 2] * 33}), Path("pictures.parquet"))
    case, network = opened(
        {"model.name": hub_models.vit(tmp_path / "vit"), "data.source": str(source)}
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path / "vit", num_labels=3)
    plain = transformers.ViTForImageClassification(config).eval()
    plain.load_state_dict(network.state_dict())
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "vit")

    expected = plain(**processor(pictures[:6], return_tensors="pt")).logits.double()
    assert torch.allclose(
        outputs.logits(network, case.dataset.records[:6], case.runtime), expected, atol=1e-5
    )
    with pytest.raises(NotApplicableError, match="image processor"):
        cia_cli.attack_reconstruct()


def test_an_adapter_trains_with_the_head_on_grey_digits(tmp_path):
    case, _ = opened(
        {
            "model.name": hub_models.vit(tmp_path / "vit"),
            "model.lora.rank": 2,
            "data.source": "digits",
        }
    )

    assert {n for n in case.rounds[0].result() if "lora_" not in n} == {
        "classifier.weight",
        "classifier.bias",
    }


def test_a_models_own_code_is_never_run(cia, tmp_path):
    model = hub_models.bert(folder := tmp_path / "bert")
    (folder / "own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    data = save(texts(200), Path("texts.parquet"))

    assert "remote code is never run" in cia.refusal(
        "audit", "--model", model, "--data", data, "--trust"
    )
    assert not Path("ran").exists()


def test_mismatches_are_named(cia, tmp_path):
    model, data = hub_models.bert(tmp_path / "bert"), save(texts(200), Path("texts.parquet"))

    assert "takes text" in cia.refusal("fl", "train", "--model", model, "--data", "digits")
    assert "--model hf:ID" in cia.refusal("fl", "train", "--lora-rank", 4)
    for file in (tmp_path / "bert").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in cia.refusal("fl", "train", "--model", model, "--data", data)


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (lambda b, a: a - b, "ab"),
        (lambda first, *, b: first - b, "ab"),
        (lambda **named: named["a"] - named["b"], "ab"),
        (lambda batch, flag=False: batch["a"] - batch["b"], "ab"),
        (lambda x, y: x - y, "01"),
        (lambda pair: pair[0] - pair[1], "01"),
    ],
)
def test_several_tensors_arrive_as_the_model_takes_them(forward, names):
    network = nn.Module()
    network.forward = forward
    batch = Records.unlabelled({names[0]: torch.tensor([5.0]), names[1]: torch.tensor([3.0])})

    assert called(network, batch).tolist() == [2]
