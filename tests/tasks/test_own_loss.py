"""Encoder-decoders, masked language models and taggers have the loss that transformers gives."""

import json
import random
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from cia_cli import train
from cia_cli.base.errors import InputError
from cia_cli.base.hub import quieten_transformers
from cia_cli.base.progress import silent
from cia_cli.checks.blind import blind_control_of_records
from cia_cli.core.records import IGNORED
from cia_cli.data.canaries import mislabelled
from cia_cli.data.table import read_parts
from cia_cli.kinds.recovery.extraction import extraction_document, writes_text
from cia_cli.models.architecture import build
from cia_cli.models.finished import settings_of
from cia_cli.schema.profile import DataOptions
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.sources.fine_tune import open_weights
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from cia_cli.tasks.masked import TURNS
from cia_cli.training.steps import batch_loss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEMBERS, SIZE = 40, 66
PIECES = ["<pad>", "<end>", "<unk>", "<start>", "<mask>", "##s", *(f"w{n}" for n in range(60))]
TAGS = ["O", "B-PER", "B-LOC"]
HEADS = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM", "masked": "MaskedLM"}
HEADS["tagger"] = "TokenClassification"


def make_tokenizer():
    inner = Tokenizer(models.WordPiece({p: n for n, p in enumerate(PIECES)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [("<start>", 3), ("<end>", 1)]
    inner.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    names = ("pad", "eos", "unk", "bos", "mask")
    special = {f"{name}_token": piece for name, piece in zip(names, PIECES, strict=False)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


TOKENIZER = make_tokenizer()


def config_of(kind, **options):
    options |= {"vocab_size": SIZE, "pad_token_id": 0}
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        return transformers.T5Config(**sizes, **options, decoder_start_token_id=0, dropout_rate=0)
    if kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        return transformers.BartConfig(**sizes, **options, d_model=32, max_position_embeddings=32)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= {"intermediate_size": 32, "initializer_range": 0.2, "max_position_embeddings": 32}
    options |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertConfig(**sizes, **options, id2label=dict(enumerate(TAGS)))


def made(kind, **options):
    """Saved as `base`."""
    quieten_transformers()
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{HEADS[kind]}")
    auto.from_config(config_of(kind, **options)).save_pretrained(base := Path("base").resolve())
    TOKENIZER.save_pretrained(base)
    return auto.from_pretrained(base)


def rows_of(kind, count=100):
    rng = random.Random(0)

    def words():
        return [
            f"w{rng.randrange(60)}" + "s" * (rng.random() < 0.2) for _ in range(rng.randint(4, 8))
        ]

    if kind == "tagger":
        return [
            {"tokens": (w := words()), "ner_tags": rng.choices(TAGS, k=len(w))}
            for _ in range(count)
        ]
    columns = ["text"] if kind == "masked" else ["source", "target"]
    return [{name: " ".join(words()) for name in columns} for _ in range(count)]


def as_tokens(row):
    if "tokens" not in row:
        return dict(TOKENIZER(row.get("source") or row["text"], text_target=row.get("target")))
    labels = [IGNORED]
    for word, tag in zip(row["tokens"], row["ner_tags"], strict=True):
        labels += [TAGS.index(tag), *[IGNORED] * word.endswith("s")]
    return {**TOKENIZER(" ".join(row["tokens"])), "labels": [*labels, IGNORED]}


def their_loss(model, row):
    fed = {name: torch.tensor([values]) for name, values in as_tokens(row).items()}
    if "labels" in fed:
        return model(**fed).loss
    tokens, total = fed.pop("input_ids"), 0
    for turn in range(TURNS):
        hidden = torch.zeros_like(tokens, dtype=torch.bool)
        hidden[0, 1 + turn : -1 : TURNS] = True
        loss = model(
            tokens.masked_fill(hidden, 4), **fed, labels=tokens.where(hidden, IGNORED)
        ).loss
        total += loss * hidden.sum()
    return total / (tokens.shape[1] - 2)


def write(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def opened(model, rows, settings=None):
    model.save_pretrained("tuned")
    sides = {
        "members": write("in.jsonl", rows[:MEMBERS]),
        "non_members": write("out.jsonl", rows[MEMBERS:]),
    }
    given = {f"records.{name}": file for name, file in sides.items()} | {"model.base": "base"}
    return open_weights("tuned", None, "run", given | (settings or {}), silent)


@torch.no_grad()
def moved(model):
    for tensor in (each for each in model.parameters() if each.requires_grad):
        tensor += 0.02 * torch.randn_like(tensor)
    return model.eval()


@torch.no_grad()
def assert_same_losses(case, model, rows):
    ours = case.signals.losses(case.rounds[-1].result(), case.dataset.records[::20])
    np.testing.assert_allclose(ours, [their_loss(model, row) for row in rows[::20]], rtol=1e-4)


@pytest.fixture(autouse=True)
def unskilled(monkeypatch):
    """Most of these models were only moved at random."""
    monkeypatch.setattr("cia_cli.sources.fidelity.require_some_skill", lambda task, fit, _: fit)
    monkeypatch.setattr("cia_cli.sources.fidelity.members_fit_worse", lambda *_, **__: ())


@pytest.mark.parametrize(
    ("kind", "adapter", "tokenised"),
    [
        ("bart", None, False),
        ("t5", {"task_type": "SEQ_2_SEQ_LM"}, True),
        ("masked", {}, True),
        ("tagger", {"task_type": "TOKEN_CLS"}, True),
    ],
)
def test_each_records_loss_is_that_of_transformers(kind, adapter, tokenised):
    model, rows = made(kind), rows_of(kind)
    if adapter is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **adapter))
    case = opened(moved(model), list(map(as_tokens, rows)) if tokenised else rows)

    assert_same_losses(case, model, rows)


@pytest.mark.parametrize("kind", ["t5", "masked", "tagger"])
def test_losses_gradients_and_the_rows_read_are_those_of_transformers(kind):
    model, rows = made(kind, tie_word_embeddings=False), rows_of(kind)
    if kind == "t5":  # As in FLAN-T5.
        model.lm_head.weight = torch.nn.Parameter(torch.randn(SIZE, 32))
        model.save_pretrained("base")
    case = opened(moved(model), rows)
    weights, records = case.rounds[-1].result(), case.dataset.records[:3]
    network = build(case.architecture, weights, case.runtime)
    ours = Pass(network, trained_tensors(network), records)
    their_loss(model, rows[1]).backward()

    assert_same_losses(case, model, rows)
    for name, tensor in (pair for pair in model.named_parameters() if pair[1].grad is not None):
        own = torch.cat([each.built() for each in ours.gradients(name)])[1] * ours.scales[1].float()
        torch.testing.assert_close(own.flatten(), tensor.grad.flatten(), atol=1e-4, rtol=1e-3)
    read = set(case.signals.rows_read(weights, records)[1].tolist())
    with_gradient = model.get_input_embeddings().weight.grad.any(dim=1).nonzero()[:, 0].tolist()
    # The decoder's start and the mask are no tokens of the record.
    assert read - {-1} == set(with_gradient) - {0, 4}


@pytest.mark.parametrize("kind", ["t5", "masked", "tagger"])
def test_members_are_found_and_others_are_not(kind):
    # In 32 bits, rounding would lead to another model on each kind of processor.
    model, rows = made(kind).double(), rows_of(kind, 200)
    collate = {
        "t5": transformers.DataCollatorForSeq2Seq,
        "masked": transformers.DataCollatorForLanguageModeling,
        "tagger": transformers.DataCollatorForTokenClassification,
    }[kind](TOKENIZER)
    # Each matrix that changes costs the attack time.
    frozen = ("SelfAttention", "encoder.block", "attention.self")
    trained = [t for name, t in model.named_parameters() if not any(map(name.count, frozen))]
    optimiser, tokens = torch.optim.Adam(trained, 2e-2, fused=True), [*map(as_tokens, rows[:20])]
    for _ in range(10 if kind == "tagger" else 60):
        optimiser.zero_grad()
        model(**collate(tokens)).loss.backward()
        optimiser.step()
    case = opened(model.float(), rows)

    outsiders = case.dataset.records[case.rows("evaluate", "calibrate", member=False)]
    for name in ["weight-change", "loss" if kind == "tagger" else "reference-ratio"]:
        spec = installed().of_kind(MembershipAttack)[name]
        assert case.task.form.suits(spec.labels or case.task.labels)
        scores = case.seen_by(spec).attack(spec, case.dataset.records[:MEMBERS] + outsiders)
        inside, untrained, others = np.split(scores, [20, MEMBERS])
        assert auc(inside, others).value > 0.8
        assert auc(untrained, others).low < 0.5 < auc(untrained, others).high
    assert writes_text(case) == (kind == "t5")
    if kind == "t5":
        repeated = extraction_document(case).extraction
        assert repeated.members.value > 0.25
        assert repeated.non_members.value == repeated.base.value == 0


@pytest.mark.parametrize("kind", ["t5", "tagger"])
def test_the_blind_control_sees_answers_and_tags(kind):
    rows = rows_of(kind)
    for row in rows[MEMBERS:]:
        if kind == "t5":
            row["target"] = " ".join(f"w{len(word)}" for word in row["target"].split())
        else:
            row["ner_tags"] = ["O"] * len(row["tokens"])
    records = opened(moved(made(kind)), rows).dataset.records
    assert blind_control_of_records(records[:MEMBERS], records[MEMBERS:]).auc.low > 0.7


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("t5", "encoder-decoder"),
        ("masked", "masked-language-model"),
        ("tagger", "token-classification"),
    ],
)
def test_a_simulation_trains_on_that_loss(kind, task):
    made(kind)
    settings = {"federation.rounds": 1, "federation.clients": 2, "canaries": 10, "task": task}
    settings |= {"model.name": "hf:base", "data.max_tokens": 16, "training.learning_rate": 1e-3}
    run = train(settings=settings | {"data.source": write("all.jsonl", rows_of(kind, 100))}).run
    case = open_case(run, None, {}, silent)

    members = case.dataset.records[np.flatnonzero(case.truth.member)]
    models = case.rounds[0].start(), case.rounds[0].result()
    before, after = (case.signals.losses(each, members).mean() for each in models)
    assert after < before
    if kind == "masked":
        network = build(case.architecture, models[1], case.runtime).train()
        with torch.no_grad():
            drawn = [float(batch_loss(network, members)) for _ in range(5)]
        assert len(set(drawn)) == 5
        assert np.mean(drawn) == pytest.approx(after, rel=0.1)


def test_tags_may_be_numbers_or_stand_in_one_string():
    rows = rows_of("tagger")
    case = opened(moved(made("tagger")), rows)
    for change in (lambda tags: list(map(TAGS.index, tags)), " ".join, str):
        other = [row | {"ner_tags": change(row["ner_tags"])} for row in rows[:MEMBERS]]
        (table,) = read_parts(write("other.jsonl", other), case.profile.data)
        assert case.dataset.encoding(table).labels.equal(case.dataset.records.labels[:MEMBERS])


def test_a_canary_keeps_one_tag_for_each_word():
    (table,) = read_parts(write("all.jsonl", rows := rows_of("tagger")), DataOptions())
    for canary in mislabelled(table, "ner_tags", 10, np.random.default_rng(0)).to_pylist():
        assert len(canary["tokens"]) == len(canary["ner_tags"])
        assert canary not in rows


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("tagger", lambda row: row | {"ner_tags": row["ner_tags"][1:]}, "words and"),
        ("tagger", lambda row: row | {"ner_tags": [7] * len(row["tokens"])}, "with 3 tags"),
        ("t5", lambda row: {"text": row["source"]}, "names none"),
    ],
)
def test_records_that_do_not_suit_are_refused(kind, change, words):
    with pytest.raises(InputError, match=words):
        opened(moved(made(kind)), list(map(change, rows_of(kind))))


@pytest.mark.parametrize(
    ("config", "kind"),
    [("BertConfig", "BertForMultipleChoice"), ("WhisperConfig", "WhisperForConditionalGeneration")],
)
def test_another_head_is_refused(config, kind):
    getattr(transformers, config)(architectures=[kind]).save_pretrained("tuned")
    with pytest.raises(InputError, match=f"{kind}, for which cia has no task"):
        settings_of(Path("tuned"), {})


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_added_tokens_without_their_tokenizer_leave_the_model_in_doubt(with_tokenizer):
    (model := made("tagger")).resize_token_embeddings(SIZE + 2, mean_resizing=False)
    if with_tokenizer:
        TOKENIZER.save_pretrained("tuned")
    premises = opened(moved(model), rows_of("tagger")).premises
    doubts = [each.status for each in premises if "without a tokenizer" in each.cause]
    assert doubts == ([] if with_tokenizer else ["open"])
