"""Secrets in a tiny language model, whose tokens are single characters and pairs of digits."""

from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import cia_cli
from cia_cli.base.errors import InputError
from cia_cli.data.secrets import Pattern, Secrets
from cia_cli.schema.profile import load_profile
from cia_cli.signals.extraction import likeliest_strings
from cia_cli.tasks.language_model import LanguageModel
from tests import hub_models
from tests.samples import save

PIN = "pin ####"
PIECES = ["<end>", *" wpin0123456789", "12", "77", " 4"]


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    name = hub_models.gpt(folder := tmp_path_factory.mktemp("gpt"))
    vocabulary = {piece: place for place, piece in enumerate(PIECES)}
    inner = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in PIECES[-3:]]))
    inner.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", model_max_length=12
    )
    tokenizer.save_pretrained(folder)
    return name


def settings_for(gpt, rate):
    source = str(save(hub_models.texts(160), Path("texts.parquet")))
    settings = {"model.name": gpt, "task": "language-model", "data.source": source}
    settings |= {"federation.clients": 1, "federation.rounds": 1, "split.members": 20}
    return settings | {
        "training.local_epochs": 60,
        "training.batch_size": 40,
        "training.learning_rate": rate,
    }


def test_planted_secrets_are_exposed_and_extracted_and_withheld_ones_are_not(cia, gpt):
    settings = settings_for(gpt, 0.01) | {"canaries": 20, "data.secret": PIN}
    # At a constant rate the loss keeps swinging, and rounding decides where the training ends.
    settings |= {"federation.rounds": 3, "training.local_epochs": 30, "training.schedule": "cosine"}
    document = cia_cli.audit(settings=settings, only="loss")
    found = document.recoveries[0].secrets

    assert (found.extracted.value, found.baseline.value <= 0.1) == (1, True)
    assert all(each.exposure > 8 for each in found.each if each.planted)
    assert found.exposures[0].withheld.high < found.exposures[0].planted.low
    assert "secrets exposure" in document.adversaries[0].shown_by
    page = Path(document.report).read_text("utf-8")
    assert ("can be extracted" in page, found.each[0].text in page) == (True, False)
    said = cia.ok("attack", "secrets", "--method", "loss").stdout
    assert [each.text in said for each in found.each] == [each.planted for each in found.each]


def test_secrets_for_ones_own_training_are_at_chance_if_they_never_trained(cia, gpt):
    made = cia.ok("canaries", "--secret", PIN, "--count", 40, "--out", "made").stdout
    assert "--secret 'pin ####'" in " ".join(made.split())
    sides = {"members": 1, "non_members": 2}
    sides = {k: save(hub_models.texts(60, n), Path(f"{n}.parquet")) for k, n in sides.items()}
    given = {"weights": gpt.removeprefix("hf:"), "canaries": "made", "only": "loss", **sides}
    settings = {"data.secret": PIN, "records.accuracy": 0}
    found = cia_cli.audit(settings=settings, **given).recoveries[0].secrets

    assert {e.text for e in found.each if e.planted} == set(
        pa.csv.read_csv("made/add-to-training.csv")["text"].to_pylist()
    )
    assert found.extracted.value <= 0.1
    assert not any(each.leak for each in found.exposures)
    with pytest.raises(InputError, match="not of the pattern"):
        cia_cli.audit(settings=settings | {"data.secret": "pin #####"}, **given)


@torch.no_grad()
def test_the_tokenizer_is_loaded_once(gpt):
    """Each load asks the hub, and the search decodes every token."""
    profile = load_profile("digits", {"model.name": gpt, "data.secret": PIN})
    secrets = Secrets.of(profile, LanguageModel())
    assert secrets.tokenizer is secrets.tokenizer


def test_the_search_finds_the_likeliest_of_all_strings(gpt):
    network = transformers.AutoModelForCausalLM.from_pretrained(gpt.removeprefix("hf:"))
    single, prompt = PIECES[:-3], [PIECES.index(each) for each in "pin"]
    texts = [f"pin {''.join(digits)}" for digits in product("0123456789", repeat=4)]
    tokens = torch.tensor([[single.index(each) for each in text] for text in texts])
    # Only the last digit's chances differ among ten strings in a row.
    logs = network(tokens[::10, :-1]).logits.log_softmax(dim=2).repeat_interleave(10, dim=0)
    best = logs.gather(2, tokens[:, 1:, None]).sum(dim=(1, 2)).topk(5).indices
    network.register_forward_hook(lambda network, given, output: output.logits)
    found = likeliest_strings(network, Pattern(PIN), prompt, single, 100)
    assert found[:5] == [texts[place] for place in best]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--secret", PIN], "Add --canaries"),
        (["--secret", "pin ##", "--canaries", 10], "allows 100 string"),
        (["--secret", r"pin \#\#\#\#", "--canaries", 10], "allows 1 string"),
        (["--secret", "#### pin", "--canaries", 10], "begins with a blank"),
        (["--secret", "pin pin pin ####", "--canaries", 10], "Raise data.max_tokens"),
        (
            ["--secret", PIN, "--canaries", 10, "--task", "classification"],
            "is for a causal language model",
        ),
    ],
)
def test_a_secret_that_could_not_be_found_is_refused(cia, gpt, flags, words):
    source = save(hub_models.texts(160), Path("texts.parquet"))
    train = "fl", "train", "--model", gpt, "--task", "language-model", "--data", source
    assert words in " ".join(cia.refusal(*train, *flags).split())
