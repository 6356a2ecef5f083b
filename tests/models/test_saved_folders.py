"""A folder from save_pretrained is audited as its trainer had it."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.hub import quieten_transformers
from cia_cli.base.progress import silent
from cia_cli.core.records import MASK
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.table import read_parts
from cia_cli.models.architecture import build, initial_weights
from cia_cli.models.bases import base_weights, is_public, located
from cia_cli.models.finished import settings_of
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import DataOptions, TextFormat
from cia_cli.sources import formats
from cia_cli.sources.fine_tune import open_weights
from cia_cli.sources.opening import open_case
from tests import hub_models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEMBERS = 40
SET = {"data.format": {"layout": "joined", "loss": "all", "start": False, "end": False}}


def words(rng, count=4):
    return " ".join(rng.choices(hub_models.WORDS, k=count))


def rows_of(make):
    rng = random.Random(0)
    return [make(rng) for _ in range(MEMBERS + 60)]


TEXTS = rows_of(lambda rng: {"text": words(rng, rng.randint(4, 7))})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    quieten_transformers()
    torch.manual_seed(0)
    sizes = hub_models.SMALL | {"hidden_size": 32, "vocab_size": 205, "initializer_range": 0.1}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    hub_models.tokenizer(bos_token="<system>").save_pretrained(folder)
    return folder


def loaded(base, kind="CausalLM", **options):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(base, **options)


@torch.no_grad()
def moved(model):
    for tensor in (each for each in model.parameters() if each.requires_grad):
        tensor += 0.05 * torch.randn_like(tensor)
    return model.eval()


def sides(rows):
    for name, part in (("in", rows[:MEMBERS]), ("out", rows[MEMBERS:])):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return {"records.members": "in.jsonl", "records.non_members": "out.jsonl"}


def opened(rows, settings=None):
    return open_weights("tuned", None, "run", sides(rows) | (settings or {}), silent)


@pytest.fixture
def unskilled(monkeypatch):
    """For models that were only moved at random."""
    monkeypatch.setattr("cia_cli.sources.fidelity.require_some_skill", lambda task, fit, _: fit)
    monkeypatch.setattr("cia_cli.sources.fidelity.members_fit_worse", lambda *_, **__: ())


@torch.no_grad()
def assert_answers_as(case, model, weights=None):
    network = build(case.architecture, weights or case.rounds[-1].result(), case.runtime)
    record = case.dataset.records[:1]
    tokens = record.stored[:, : record.fields[MASK].sum()]
    theirs = model(input_ids=tokens).logits
    ours = network(input_ids=record.stored, attention_mask=record.fields[MASK])
    torch.testing.assert_close(ours[:, : theirs.shape[1]], theirs, atol=1e-4, rtol=1e-3)


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)


@pytest.mark.parametrize(
    "config",
    [
        lora(rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 3}, use_dora=True),
        lora(init_lora_weights="pissa", modules_to_save=["embed_tokens", "lm_head"]),
        lora(target_modules=["embed_tokens", "up_proj"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.VeraConfig(r=4),
    ],
    ids=["patterns", "pissa", "embedding", "ia3", "vera"],
)
def test_an_adapter_answers_as_under_peft_and_starts_as_its_base(base, config, unskilled):
    (model := moved(peft.get_peft_model(loaded(base), config))).save_pretrained("tuned")
    case = opened(TEXTS, SET)

    assert_answers_as(case, model)
    assert_answers_as(case, loaded(base), initial_weights(case.architecture, 0, case.runtime))
    assert case.architecture.has_adapter
    assert not any("mlp.down_proj.weight" in name for name in case.rounds[-1].result())


@pytest.mark.parametrize("trained", [False, True])
def test_an_embedding_that_was_saved_beside_an_adapter_counts_if_it_trained(
    base, trained, unskilled
):
    (model := loaded(base)).resize_token_embeddings(208, mean_resizing=False)
    model = peft.get_peft_model(model, lora())
    model.get_input_embeddings().requires_grad_(trained)
    moved(model).save_pretrained("tuned")
    case = opened(TEXTS, SET)

    assert_answers_as(case, model)
    assert ("model.embed_tokens.weight" in case.layout.trained) == trained


def test_a_merged_model_keeps_its_own_head_and_tokens_and_outlives_its_folder(base, unskilled):
    (tokenizer := hub_models.tokenizer()).add_tokens(["new"])
    (model := loaded(base)).resize_token_embeddings(206, mean_resizing=False)
    model = peft.get_peft_model(model, lora(modules_to_save=["embed_tokens", "lm_head"]))
    model = moved(model).merge_and_unload()
    for tensor in model.parameters():
        tensor.data = tensor.data.bfloat16()
    model.config.tie_word_embeddings = True
    model.save_pretrained("tuned", max_shard_size="20KB")
    tokenizer.save_pretrained("tuned")
    Path("tuned/README.md").write_text(f"---\nbase_model:\n- {base}\n---\n")
    Path("tuned/train.json").write_text("a record")
    opened([{"text": f"new {row['text']}"} for row in TEXTS], SET)
    shutil.rmtree("tuned")
    case = open_case(shutil.move("run", "moved"), None, None, silent)
    public = base_weights(case.architecture, case.profile.model.base)["lm_head.weight"]

    assert_answers_as(case, model.float())
    assert case.dataset.records.stored[0, 0] == 205
    assert public.equal(loaded(base).lm_head.weight)
    assert initial_weights(case.architecture, 0, case.runtime)["lm_head.weight"][:205].equal(public)
    assert not Path("moved/model/train.json").exists()


@pytest.mark.parametrize(
    ("problem", "task", "labels", "names"),
    [
        (None, None, ["Yes", "no"], ("Yes", "no")),
        (None, None, [0, 1], ("0", "1")),
        ("multi_label_classification", "multi-label", [["yes"], ["no", "yes"], []], ("yes", "no")),
        ("regression", "regression", [[0.5, 1], [2, 0.1]], ("label 0", "label 1")),
    ],
)
def test_a_head_is_read_by_its_config(base, problem, task, labels, names, unskilled):
    said = {"id2label": {0: "yes", 1: "no"}, "problem_type": problem}
    (model := moved(loaded(base, "SequenceClassification", **said))).save_pretrained("tuned")
    rows = [row | {"label": labels[n % len(labels)]} for n, row in enumerate(TEXTS)]
    case = opened(rows, {"model.name": f"hf:{base}"})

    assert (case.profile.task, case.dataset.classes) == (task, names)
    assert_answers_as(case, model)
    assert "score.weight" not in base_weights(case.architecture, str(base))


def test_a_base_that_only_the_folder_names_may_be_lost(base, unskilled):
    for each in (loaded(base), hub_models.tokenizer()):
        each.save_pretrained("tuned")
    Path("tuned/README.md").write_text("---\nbase_model: /home/someone/base\n---\n")
    (caveat,) = opened(TEXTS, SET).caveats

    assert (caveat.code, "--base" in caveat.text, "someone" in caveat.text) == (
        "lost-base",
        True,
        False,
    )
    assert not open_case("run", None, {"model.base": str(base)}, silent).caveats
    with pytest.raises(InputError, match="no folder /nowhere"):
        open_case("run", None, {"model.base": "hf:/nowhere"}, silent)


@pytest.mark.parametrize(
    ("file", "entries", "message"),
    [
        ("tuned/adapter_config.json", {"base_model_name_or_path": "/gone"}, "--base"),
        ("tuned/adapter_config.json", {"target_modules": ["q_proj"]}, "no place for"),
        ("tuned/adapter_config.json", {"target_modules": "all-linear"}, "lacks"),
        ("tuned/adapter_config.json", {"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ("tuned/adapter_config.json", {"megatron_config": {"a": 1}}, "megatron_config"),
        ("base/config.json", {"max_position_embeddings": 2048.0}, "max_position_embeddings"),
        ("base/config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("base/tokenizer_config.json", {"chat_template": "{% if %}"}, "chat template"),
    ],
)
def test_what_cannot_be_loaded_is_named(base, file, entries, message):
    peft.get_peft_model(loaded(shutil.copytree(base, "base")), lora()).save_pretrained("tuned")
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | entries))

    with pytest.raises(InputError, match=message):
        opened([{"question": row["text"], "answer": "w1"} for row in TEXTS])


def test_bases_are_told_apart_by_their_names(base):
    public = "someone/model@v1", "timm:resnet18", "ResNet18_Weights.IMAGENET1K_V1"
    Path("timm").mkdir()
    Path("timm/config.json").write_text('{"architecture": "none", "pretrained_cfg": {"tag": "a"}}')

    assert [located(each).partition(":")[0] for each in public] == ["hf", "timm", "torchvision"]
    assert all(map(is_public, public))
    assert not any(map(is_public, (str(base), f"hf:{base}", "absent.safetensors")))
    assert settings_of(Path("timm"), {}) == {
        "model.name": "timm:none.a",
        "model.lost_base": "timm:none.a",
    }


def test_a_base_is_found_inside_a_model_that_holds_it(monkeypatch):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2)), "head": nn.Linear(2, 2)})
    monkeypatch.setattr("cia_cli.models.bases.skeleton", lambda _: model)
    save_file(model["body"].half().state_dict(), "base.safetensors")
    found = base_weights(Architecture(name="own", input_shape=(2,), classes=2), "base.safetensors")

    assert {n: t.dtype for n, t in found.items()} == dict.fromkeys(
        ["body.0.weight", "body.0.bias"], torch.float32
    )


def trained_on(base, pairs, tokenizer):
    """Each pair is a text without a loss, and the text after it."""
    rows = [[tokenizer(text).input_ids for text in pair] for pair in pairs[:MEMBERS]]
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in rows], True)
    labels = nn.utils.rnn.pad_sequence(
        [torch.tensor([-100] * len(a) + b) for a, b in rows], True, -100
    )
    model = loaded(base)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        model(input_ids=tokens, labels=labels).loss.backward()
        optimiser.step()
    for each in (model, tokenizer):
        each.save_pretrained("tuned")
    return labels


@pytest.mark.parametrize(
    ("given", "learnt", "loss"),
    [
        ("", "<user> {prompt} <end> <assistant> {completion} <end>", "all"),
        ("<user> {prompt} <end> <assistant>", "{completion} <end>", "answers"),
        ("{prompt}", "{completion} <end>", "answers"),
        ("<system>", "{prompt} {completion}", "all"),
    ],
)
def test_the_trainers_format_is_found_on_records_that_are_not_evaluated(
    base, given, learnt, loss, monkeypatch
):
    rows = rows_of(lambda rng: {"prompt": words(rng), "completion": words(rng)})
    tokenizer = hub_models.tokenizer(chat_template=hub_models.TEMPLATE, bos_token="<system>")
    labels = trained_on(base, [(given.format(**r), learnt.format(**r)) for r in rows], tokenizer)
    trials, choose = [], formats.Trial.format
    monkeypatch.setattr(
        formats.Trial, "format", lambda trial: trials.append(trial) or choose(trial)
    )
    case, again = opened(rows, {"model.base": str(base)}), open_case("run", None, None, silent)
    (trial,) = trials
    seen = {*trial.members.texts("prompt", ""), *trial.others.texts("prompt", "")}

    assert case.dataset.records.labels[:MEMBERS, : labels.shape[1]].equal(labels)
    assert (case.dataset.records.labels[:, labels.shape[1] :] == -100).all()
    assert case.profile.data.format.loss == loss
    assert "The records are read as" in case.dataset.notes[-1]
    assert seen.isdisjoint(rows[n]["prompt"] for n in case.truth.rows("evaluate", "calibrate"))
    assert again.dataset.fingerprint == case.dataset.fingerprint
    assert np.array_equal(again.truth.role, case.truth.role)


@pytest.mark.parametrize("cut", [16, 40])
def test_records_are_cut_only_where_the_training_cut_them(base, cut):
    rows = rows_of(lambda rng: {"text": words(rng, 40)})
    trained_on(
        base, [("", " ".join(r["text"].split()[:cut])) for r in rows], hub_models.tokenizer()
    )

    assert opened(rows, {"model.base": str(base)}).dataset.records.fields[MASK][0].sum() == cut


def test_rows_of_tokens_are_taken_as_they_are(base, unskilled):
    loaded(base).save_pretrained("tuned")
    lists = rows_of(lambda rng: rng.choices(range(205), k=rng.randint(3, 300)))
    rows = [{"input_ids": r, "completion_mask": [0, 0] + [1] * (len(r) - 2)} for r in lists]
    records = opened(rows).dataset.records

    for tokens, row, labels in zip(lists, records.stored, records.labels, strict=True):
        assert row[: len(tokens)].tolist() == tokens
        assert labels[labels >= 0].tolist() == tokens[2:]
    with pytest.raises(InputError, match="the token 205"):
        open_case("run", None, sides([{"input_ids": [*r, 205]} for r in lists]), silent)


@pytest.mark.parametrize("answers", [["1971-03-07"] * 2, ["1.50", "1,234"], ["NA", " true"]])
def test_answers_stay_as_they_were_typed(answers):
    Path("a.csv").write_text("question,answer\n" + "".join(f'w1,"{a}"\n' for a in answers))
    Path("a.jsonl").write_text("\n".join(json.dumps({"question": 1, "answer": a}) for a in answers))

    for file in ("a.csv", "a.jsonl"):
        (table,) = read_parts(file, DataOptions(format=TextFormat()))
        assert table.column("answer").to_pylist() == answers


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_the_template_gets_tools_and_their_calls(file):
    template = (
        "{{ tools[0].name }} {% for m in messages %}{{ m.content }} {% for call in m.tool_calls %}"
        "{{ call.arguments.values() | join(' ') }} {% endfor %}{% endfor %}"
    )
    calls = [{"arguments": {"a": "w3"}}, {"arguments": {"b": "w4"}}]
    asked = [{"type": "text", "text": "w2"}] if file == "a.jsonl" else "w2"
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "tool_calls": calls}]
    row = {"messages": [*turns, {"role": "tool", "content": "w5"}], "tools": [{"name": "w1"}]}
    if file == "a.jsonl":
        Path(file).write_text(json.dumps(row))
    else:
        pq.write_table(pa.Table.from_pylist([row]), file)
    (table,) = read_parts(file, DataOptions(format=TextFormat()))
    tokenizer = hub_models.tokenizer(chat_template=template)
    (made,) = Tokens(tokenizer, ["messages"], 32, True, format=TextFormat()).rows(table)

    assert tokenizer.decode(made["labels"]) == "w1 w2 w3 w4 w5"
