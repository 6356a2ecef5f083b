"""Language models, from the text to the verdict."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import cia_cli
from benchmarks.counting import counted
from cia_cli.base.errors import InputError
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK
from cia_cli.core.stream import Round, held
from cia_cli.data.sources import load_dataset
from cia_cli.models.architecture import build
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import load_profile
from cia_cli.signals import outputs, scratch
from cia_cli.signals.cached import Signals
from cia_cli.sources.opening import open_case
from cia_cli.tasks.catalogue import task_named
from cia_plugins.updates.models import gradient_points
from tests import hub_models
from tests.hub_models import texts
from tests.samples import save

ON_TOKENS = ["reference-ratio", "min-k", "windows", "error-zone"]
ON_ROUNDS = ["trajectory", "trajectory-aggregate", "trajectory-participant"]


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    return hub_models.gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def adapted(gpt, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    settings = {
        "model.name": gpt,
        "model.lora.rank": 6,
        "task": "language-model",
        "data.source": str(save(texts(800), folder / "texts.parquet")),
        "split.members": 120,
        "federation.rounds": 2,
        "training.learning_rate": 0.003,
    }
    return cia_cli.train(settings=settings, out=folder / "run").run


def encoded(table, model, **settings):
    given = {"model.name": model, "data.source": str(save(table, Path("table.parquet")))}
    settings = {f"data.{key}": value for key, value in settings.items()}
    return load_dataset(
        load_profile("digits", given | settings), task_named("language-model")
    ).records


def learnt(records, row=0):
    labels = records.labels[row, 1:]
    return hub_models.tokenizer().decode(labels[labels >= 0])


def aucs(document):
    return {t.method: t.auc for each in document.adversaries for t in each.tried}


def test_the_loss_and_min_k_are_those_of_the_whole_logits(gpt, adapted):
    case = open_case(adapted, None, None, lambda event: None)
    records = case.dataset.records[:20]
    network = build(case.architecture, case.rounds[0].start(), case.runtime)
    ours = outputs.logits(network, records, Runtime.create())
    plain = transformers.AutoModelForCausalLM.from_pretrained(gpt.removeprefix("hf:"))

    for row, loss in enumerate(case.task.losses(ours, records.labels)):
        tokens = records.stored[row, : records.fields[MASK][row].sum()][None]
        with torch.no_grad():
            theirs = plain(tokens, labels=tokens)
        logs, wanted = theirs.logits[0, :-1].log_softmax(dim=1), tokens[0, 1:]
        mean = (logs.exp() * logs).sum(dim=1)
        spread = (logs.exp() * (logs - mean[:, None]) ** 2).sum(dim=1).sqrt()
        z = (logs[range(len(wanted)), wanted] - mean) / spread
        assert float(loss) == pytest.approx(float(theirs.loss), rel=1e-5)
        assert ours[row, 1::3][: len(z)].tolist() == pytest.approx(z.tolist(), abs=1e-3)
        assert ours[row, 2::3][: len(z)].tolist() == (logs.argmax(dim=1) == wanted).tolist()


def test_a_run_holds_the_adapter_and_not_its_base(adapted):
    weights = Run.open(Path(adapted)).rounds()[-1].result()

    assert [name.split(".")[-3] for name in sorted(weights)] == ["lora_A", "lora_B"]


def test_kept_gradients_give_what_autograd_gives(adapted, tmp_path, monkeypatch):
    case = open_case(adapted, None, None, lambda event: None)
    round, records = case.rounds[1], case.dataset.records[:12]
    start, kept = round.start(), scratch.Scratch(tmp_path)

    def cosines(name, records, kept):
        cache = type(case.run.cache)(tmp_path / name)
        signals = Signals(case.architecture, case.runtime, cache, kept)
        return signals.cosines(start, [round.result], records)[:, 0]

    cosines("some", records[::2], kept)
    network, expected = build(case.architecture, start, case.runtime), []
    update = torch.cat([(start[name] - round.result()[name]).flatten() for name in start])
    for record in records.batches(1):
        loss = case.task.losses(case.task.forward(network, record), record.labels)
        parts = torch.autograd.grad(loss.sum(), [network.get_parameter(name) for name in start])
        expected.append(
            float(torch.cosine_similarity(torch.cat([p.flatten() for p in parts]), update, 0))
        )

    with counted() as passes:
        assert cosines("all", records, kept) == pytest.approx(expected, abs=2e-4)
    assert len(passes.distinct) == 6
    monkeypatch.setattr(scratch, "_MOST_ON_DISK", 0)
    full = scratch.Scratch(tmp_path)
    assert cosines("none", records, full) == pytest.approx(expected, abs=2e-4)
    assert not full._file.size


@pytest.mark.slow
def test_every_view_of_the_rounds_finds_an_adapters_members(adapted):
    document = cia_cli.audit(adapted)
    found, server = aucs(document), document.adversaries[-1]

    assert found["trajectory"].low > 0.8
    assert all(found[name].low > 0.6 for name in ON_ROUNDS)
    assert server.source.accuracy.low > 0.6
    assert [each.control.outcome for each in document.adversaries] == ["found"] * 4
    assert {each.name for each in document.skipped} == {
        *("prediction", "lira", "rmia", "grad", "loss", "fedmia", "trajectory-plain")
    }


def test_one_pass_serves_three_rounds_unless_the_members_are_being_fitted():
    losses = [{"loss": torch.tensor(float(each))} for each in (6, 5.8, 5.6, 5.4, 5.2, 3, 1, 0.5)]
    rounds = [Round(n, held(a), held(b), (), ()) for n, (a, b) in enumerate(pairwise(losses))]
    signals = SimpleNamespace(is_adapted=True, losses=lambda model, records: model["loss"])

    def points(members):
        found = gradient_points(SimpleNamespace(signals=signals), rounds, members)
        return [float(point()["loss"]) for point in found]

    assert points(["member"]) == pytest.approx([5.7, 5.7, 5.7, 5.3, 4.1, 2, 0.75])
    assert (apart := points([])) == pytest.approx([5.9, 5.7, 5.5, 5.3, 4.1, 2, 0.75])
    rounds[1] = replace(rounds[1], number=0)
    assert points(["member"]) == apart


def test_records_that_never_trained_are_at_chance(adapted):
    sides = {
        n: save(texts(300, seed), Path(f"{seed}.parquet"))
        for seed, n in ((1, "members"), (2, "non_members"))
    }
    document = cia_cli.audit(adapted, **sides, only=[*ON_TOKENS, *ON_ROUNDS[:2]])

    assert len(found := aucs(document)) == 6
    assert all(abs(auc.value - 0.5) < 0.1 for auc in found.values())
    assert not document.blind.sets_differ


def test_the_blind_control_reads_the_text(adapted):
    members = save(texts(100, 1, hub_models.WORDS[:150]), Path("members.parquet"))
    others = save(texts(100, 2), Path("others.parquet"))

    assert cia_cli.audit(
        adapted, members=members, non_members=others, only="loss"
    ).blind.sets_differ


def tuned(gpt, lora=None):
    """As a user would, with no part of cia."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt.removeprefix("hf:"))
    model = get_peft_model(model, lora) if lora else model
    batch = hub_models.tokenizer(pad_token="<end>")(
        texts(40)["text"].to_pylist(), padding=True, return_tensors="pt"
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.02 if lora else 0.003)
    for _ in range(20):
        optimiser.zero_grad()
        model(**batch, labels=batch.input_ids.where(batch[MASK] > 0, -100)).loss.backward()
        optimiser.step()
    model.save_pretrained("tuned")
    sides = {"members": texts(40), "non_members": texts(120, 1)}
    return {name: save(table, Path(f"{name}.parquet")) for name, table in sides.items()}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_finished_folder_gives_its_members_away(gpt, is_adapter):
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=5,
        target_modules=["c_fc", "c_proj"],
        modules_to_save=["ln_f"],
    )
    sides = tuned(gpt, lora if is_adapter else None)
    document = cia_cli.audit(
        weights="tuned", model=None if is_adapter else gpt, **sides, only=ON_TOKENS
    )

    assert list(found := aucs(document)) == ON_TOKENS
    assert all(auc.value > 0.9 for auc in found.values())
    assert document.adversaries[0].control.outcome == "found"


def test_a_fine_tune_without_its_base_has_a_gap(gpt):
    sides = tuned(gpt)
    hub_models.tokenizer(model_max_length=32).save_pretrained("tuned")
    document = cia_cli.audit(weights="tuned", **sides, only=ON_TOKENS)

    assert list(aucs(document)) == ["min-k"]
    assert {each.name for each in document.skipped if each.why == "gap"} == {*ON_TOKENS} - {"min-k"}


CHAT = [
    ("system", "w1"),
    ("user", "w2 w3"),
    ("assistant", "w4 w5"),
    ("user", "w4"),
    ("assistant", "w6"),
]


@pytest.mark.parametrize("template", [None, hub_models.TEMPLATE])
def test_only_the_answers_are_learnt(template, tmp_path):
    model = hub_models.gpt(tmp_path / "gpt", chat_template=template)
    chat = pa.table({"messages": [[{"role": role, "content": text} for role, text in CHAT]]})
    renamed = {"user": "human", "assistant": "gpt"}
    shared = pa.table(
        {"conversations": [[{"from": renamed.get(r, r), "value": t} for r, t in CHAT]]}
    )
    alpaca = pa.table({"instruction": ["w1"], "input": [None], "output": ["w2 w3"]})
    columns = pa.table({"q": ["w1 " * 50], "a": ["w2 w3"]})

    assert learnt(encoded(chat, model)) == learnt(encoded(shared, model)) == "w4 w5 <end> w6 <end>"
    assert learnt(encoded(alpaca, model)) == "w2 w3 <end>"
    assert learnt(encoded(columns, model, inputs=["q"], answer="a")) == "w2 w3 <end>"
    with pytest.raises(InputError, match=r"Record 0 .* no answer"):
        encoded(pa.table({"messages": [[{"role": "user", "content": "w1"}]]}), model)


def test_every_text_has_a_token_to_learn(gpt):
    records = encoded(pa.table({"text": ["w1 w2 w3", "w1", "", None, "w7 " * 99]}), gpt)

    assert (records.labels[:, 1:] >= 0).sum(dim=1).tolist() == [2, 1, 1, 1, 31]


def test_canaries_are_texts_with_their_tokens_mixed(gpt):
    given = {"model.name": gpt, "data.source": str(save(texts(60), Path("table.parquet")))}
    plain, planted = (
        load_dataset(load_profile("digits", given | {"canaries": n}), task_named("language-model"))
        for n in (0, 10)
    )
    before, after = plain.records.stored, planted.records.stored

    assert np.array_equal((before != after).any(dim=1), planted.canaries)
    assert torch.equal(before.sort().values, after.sort().values)
    assert torch.equal(planted.records.labels, after.where(plain.records.labels >= 0, -100))


def test_what_is_no_causal_language_model_is_refused(cia, tmp_path):
    masked, data = (
        hub_models.bert(tmp_path / "bert", "BertForMaskedLM"),
        save(texts(200), Path("t.parquet")),
    )
    train = ["fl", "train", "--data", data, "--task", "language-model"]

    assert "sees the tokens" in cia.refusal(*train, "--model", masked)
    assert "needs its tokenizer" in cia.refusal(*train)
    assert "--answer" in cia.refusal(*train, "--model", masked, "--label", "text")


def test_attacks_on_tokens_do_not_apply_to_a_classifier(cia, run):
    assert "is for language models" in cia.refusal(
        "attack", "mia", "--run", run, "--method", "min-k"
    )


def test_passes_in_bfloat16_give_an_adapters_cosines(adapted, tmp_path, monkeypatch):
    case = open_case(adapted, None, None, lambda event: None)
    round, records = case.rounds[1], case.dataset.records[:24]

    def cosines(name):
        signals = Signals(case.architecture, case.runtime, type(case.run.cache)(tmp_path / name))
        return signals.cosines(round.start(), [round.result], records)

    exact = cosines("exact")
    monkeypatch.setattr("cia_cli.base.runtime._LARGE", 0)
    monkeypatch.setattr(type(case.runtime), "has_bfloat16", True)
    assert 0 < (cosines("rounded") - exact).std() < 0.1 * exact.std()
    base = build(case.architecture, round.start(), case.runtime).parameters()
    assert {each.dtype for each in base} == {torch.float32}
