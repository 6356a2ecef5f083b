"""Text that a tiny language model repeats."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.core.stream import held
from cia_cli.kinds.recovery.extraction import extraction_document
from cia_cli.reports.recovery import account
from cia_cli.signals import outputs
from cia_cli.signals.continuations import continuations
from cia_cli.sources.opening import open_case
from tests import hub_models
from tests.samples import save


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Its model has learnt some of its members by heart, and not all."""
    folder = tmp_path_factory.mktemp("repeating")
    settings = {"model.name": hub_models.gpt(folder / "gpt"), "task": "language-model"}
    settings |= {"data.source": str(save(hub_models.texts(200), folder / "texts.parquet"))}
    settings |= {"federation.clients": 1, "federation.rounds": 1, "split.members": 60}
    settings |= {"training.local_epochs": 12, "training.batch_size": 60}
    settings |= {"training.learning_rate": 0.005, "data.max_tokens": 12}
    return open_case(cia_cli.train(settings=settings, out=folder / "run").run, None, {}, silent)


def generated(case, member):
    """For each record: whether greedy decoding writes it, and the chance that sampling does."""
    network = transformers.AutoModelForCausalLM.from_pretrained(case.architecture.name[3:])
    network.load_state_dict(case.rounds[-1].result())
    records = case.records("evaluate", member=member)
    asked = continuations(records, case.records("fit", member=False))
    for tokens, flags in zip(records.stored, asked, strict=True):
        if flags.any():
            start, count = int(flags.argmax()), int(flags.sum())
            whole = tokens[None, : start + count]
            written = network.generate(whole[:, :start], max_new_tokens=count, do_sample=False)
            labels = whole.where(torch.from_numpy(flags[: start + count]), IGNORED)
            loss = network(whole, labels=labels).loss.detach()
            yield torch.equal(written, whole), float((-count * loss).exp())


def test_the_shares_are_those_of_real_generation(case):
    document = extraction_document(case)
    found = document.extraction
    same, chances = np.array(list(generated(case, member=True))).T

    assert 0.3 < same.mean() < 1
    assert (document.counts.members, found.members.value) == (len(same), same.mean())
    assert found.sampled.members.value == pytest.approx((1 - (1 - chances) ** 100).mean(), 1e-4)
    assert (found.non_members.value, found.base.value, found.leak) == (0, 0, True)
    assert found.too_short + len(same) + document.counts.non_members == len(case.rows("evaluate"))


def test_records_that_never_trained_are_not_repeated(case):
    truth, strangers = case.truth, case.rows("fit", member=False)[30:]
    role, owner = truth.role.copy(), truth.owner.copy()
    role[truth.member], role[strangers], owner[strangers] = "unused", "evaluate", 0
    document = extraction_document(replace(case, truth=replace(truth, role=role, owner=owner)))
    found = document.extraction

    assert document.counts.members > 20
    assert (found.members.value, found.leak, document.leak_to("model")) == (0, False, None)
    assert found.sampled.members.value < 0.01


def test_a_model_that_is_its_own_base_has_none(case):
    untrained = replace(case.rounds[-1], result=held(case.signals.base_model()))
    found = extraction_document(replace(case, rounds=(untrained,))).extraction
    assert (found.base, found.sampled.base, found.members.value) == (None, None, 0)


def test_records_that_are_all_too_short_give_no_figure(case, monkeypatch):
    monkeypatch.setattr("cia_cli.signals.continuations.FEWEST_TOKENS", 12)
    document = extraction_document(case)
    assert (document.extraction.members, document.extraction.leak) == (None, False)
    assert "too short" in account(document).finding


def drawn():
    config = transformers.GPT2Config(vocab_size=128, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def letters(text):
    return {"input_ids": torch.tensor(list(text.encode()[:16])), MASK: torch.ones(16, dtype=int)}


def test_a_model_that_began_at_random_has_no_base():
    settings = {"model.name": f"{__name__}:drawn", "data.preprocess": f"{__name__}:letters"}
    settings |= {"data.source": str(save(hub_models.texts(80), Path("texts.parquet")))}
    settings |= {"task": "language-model", "federation.clients": 1, "federation.rounds": 1}
    document = cia_cli.attack_extract(run=cia_cli.train(settings=settings).run)
    assert (document.extraction.members.value, document.extraction.base) == (0, None)
    assert "No base" in account(document).note


def test_an_audit_shows_it_without_any_text_and_the_attack_takes_no_pass(cia, case, monkeypatch):
    audit = cia_cli.audit(case.run.folder, only="reference-ratio")
    page = Path(audit.report).read_text("utf-8")
    stored = (case.run.folder / "audit.json").read_text("utf-8")
    beginnings = [text[:14] for text in hub_models.texts(200)["text"].to_pylist()]

    assert "extraction" in audit.adversary("model").shown_by
    assert audit.adversary("participant").verdict == "not tested"
    assert f"word for word for {audit.extraction.members.value:.1%} of the members" in page
    assert not any(each in page + stored for each in beginnings)
    monkeypatch.setattr(outputs, "in_order", pytest.fail)
    assert extraction_document(case).extraction == audit.extraction
    monkeypatch.undo()
    assert "Members, under the base" in cia.ok("attack", "extract", "--run", audit.run).stdout


def test_a_classifier_is_refused(cia, run):
    assert "--task language-model" in cia("attack", "extract", "--run", run).stderr


def laid_out(texts, left=False):
    """A letter is a token, and a capital has a loss."""
    padded = [text.rjust(64) if left else text.ljust(64) for text in texts]
    tokens = torch.tensor([list(map(ord, text.lower())) for text in padded])
    learnt = torch.tensor([[each.isupper() for each in text] for text in padded])
    return padded, Records(tokens, tokens.where(learnt, IGNORED), {MASK: tokens != ord(" ")})


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("text", "other", "wanted"),
    [
        ("ABCDEFGHIJKL", "ZZ", "GHIJKL"),
        ("A" * 30 + "B" * 10 + "C" * 20, "ZZ", "C" * 20),
        ("ABCDEFG", "ZZ", ""),
        ("ABCDEFGHIJKL", "ABCDEFGHIJKL", ""),
        ("ABCDEFGHSIGNED", "ZZSIGNED", "EFGH"),
        ("sysaskONEagainSECONDXbye", "syszZX", "SECOND"),
        ("sysaskNOX", "syszZX", ""),
        ("systemABCDEFGHX", "systemZX", "EFGH"),
        ("ALONGSYSTEMTURNWHOISREPLYX", "ALONGSYSTEMTURNZX", "REPLY"),
    ],
)
def test_the_continuation_is_the_records_own_end(text, other, wanted, left):
    (padded,), records = laid_out([text], left)
    (asked,) = continuations(records, laid_out([other] * 3 + ["YY"] * 7, left)[1])
    assert "".join(each for each, flag in zip(padded, asked, strict=True) if flag) == wanted
