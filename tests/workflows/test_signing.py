"""What the report says was audited, and the commands that it and the terminal print."""

import hashlib
import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from rich.console import Console

import cia_cli
from cia_cli.base.progress import Partial
from cia_cli.base.references import trust
from cia_cli.display.audit import audit_summary, latest
from cia_cli.reports.page import render
from cia_cli.reports.people import plural
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.documents.premises import Caveat
from tests.samples import QUICK, flags, noisy_table, save


def words_of(command):
    program, *words = shlex.split(command, comments=True)
    assert program == "cia"
    return words


def printed(document):
    """The page's commands, of which the first is the next step."""
    page = Path(document.report).read_text("utf-8")
    commands = re.findall('"command">(.*?)</code>', re.sub("</?span>", "", page))
    return [words_of(html.unescape(each)) for each in commands]


def followed(cia, *words):
    """Each audit on the way that the pages' steps lead, and the first step that is no audit."""
    audits = []
    while words[0] == "audit":
        assert len(audits) < 5, "The steps go round in a circle"
        trust.named.clear()
        result = cia(*words, "--json")
        assert result.exit_code in (0, 3), result.output
        audits.append(audit := AuditDocument(**json.loads(result.stdout)))
        words = printed(audit)[0]
        assert [words] == list(map(words_of, audit.next_steps))
    return audits, words


def outputs(leak):
    rng = np.random.default_rng(0)
    label, member, hard = rng.integers(2, size=3000), np.arange(3000) < 800, rng.normal(size=3000)
    own, reference = (2 * label - 1) * (1 + hard + rng.normal(size=(2, 3000)) / 3)
    own += leak * member * (2 * label - 1)
    table = {"member": member, "label": label, "logit": own, "ref1_logit": reference}
    return save(pa.table(table), Path("outputs.parquet"))


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_the_steps_lead_from_a_partial_audit_to_a_pass_and_a_copy_to_sign(cia):
    given = "--predictions", outputs(leak=0), "--out", "it's", "--fail-below", "accuracy=0.7"
    audits, last = followed(cia, "audit", *given, "--only", "loss")
    assert [[each.outcome for each in audit.gate] for audit in audits] == [
        *[["within"]] * 3,
        ["within", "within"],
    ]
    assert [audit.vouched for audit in audits] == [[], [], ["members"], ["members"]]
    cia.ok(*last)
    page = Path("it's-report.html").read_text("utf-8")
    assert "Verdict: no leak found, gate passed" in page
    assert sha256("outputs.parquet") in page.partition("<h2")[0]
    assert "Signature" in page.rpartition("<h2")[2]


def test_a_table_that_leaks_cannot_be_protected_so_its_members_are_ranked(cia):
    audits, last = followed(cia, "audit", "--predictions", outputs(leak=2), "--out", "./-run")
    assert [each.riskiest and each.riskiest.members for each in audits] == [None, 800]
    cia.ok(*last)
    tpr = audits[-1].widest.strongest.rates[0].tpr
    assert f"about {100 * tpr.value:.0f} can be recognised" in Path(last[-1]).read_text("utf-8")


def test_a_leak_leads_to_protection_within_all_its_limits(memorised_run):
    run = shutil.copytree(memorised_run, "run", ignore=shutil.ignore_patterns("*audit.json"))
    events, given = [], {"only": "trajectory,loss", "quick": True}
    audit = cia_cli.audit(run, **given, progress=events.append)
    assert printed(audit)[0] == ["protect", "run", "--limit", "server.tpr=0.1"]
    lines = [latest(each.results) for each in events if isinstance(each, Partial)]
    assert len(set(lines)) == len(lines) == 4

    for each in audit.subject.digests:
        assert (
            sha256({"stored": run, "file": memorised_run.parent}[each.of] / Path(each.name))
            == each.sha256
        )
    assert [each.role for each in audit.subject.digests] == ["weights", "data"]
    searched = audit.model_copy(update={"caveats": [Caveat.of("searched", "It was <picked>.")]})
    assert "It was &lt;picked&gt;." in render(searched).partition("<h2")[0]

    screen = Console(width=80, force_terminal=True)
    full = audit.model_copy(update={"skipped": [], "caveats": [], "premises": audit.premises[:1]})
    assert len(screen.render_lines(audit_summary(full))) < 24

    limits = {"server.auc": 0.6, "server.tpr": 1}
    gated = cia_cli.audit(run, **given, fail_above=limits, vouch="no-base")
    every = ["--limit", "server.auc=0.6", "--limit", "server.tpr=1.0"]
    assert printed(gated)[0][2:] == [*every, "--vouch", "no-base"]
    within = cia_cli.audit(run, **given, fail_above={"server.tpr": 1})
    assert (within.verdict, printed(within)[0][0]) == ("leak", "report")


def test_too_few_held_out_records_lead_to_a_larger_split(cia):
    data = save(noisy_table(1500), Path("data.parquet"))
    short = flags(QUICK | {"split.test": 100, "split.members": 100, "federation.rounds": 1})
    cia.ok("fl", "train", "--data", data, *short, "--out", "run")
    audit = cia_cli.audit("run", only="trajectory", fail_above={"server.tpr": 0.5})
    # As if the other attacks had run too, which would only take time.
    Path(audit.report).write_text(render(audit.model_copy(update={"skipped": []})), "utf-8")
    said = cia(*printed(audit)[0], "--only", "trajectory", "--json")
    larger = AuditDocument(**json.loads(said.stdout))
    assert (larger.run, larger.rows_trained) == ("run-larger", audit.rows_trained)
    assert [bool(each.unmet("server", "size")) for each in (audit, larger)] == [True, False]


def test_the_commands_for_the_tests_that_were_not_run_do_run(cia, run):
    _, attribute, reconstruct = printed(cia_cli.audit(run, only="loss"))
    assert cia.json(*reconstruct, "--set", "reconstruction.inversion.iterations=1")[
        "reconstruction"
    ]
    page = Path(cia.json(*attribute, "--only", "loss")["report"]).read_text("utf-8")
    assert re.search("Attributes.</b> (No attacker names|From the rest)", page)


def test_handed_over_files_keep_their_digests_and_their_code_is_trusted(cia):
    Path("net.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(24, 4)\n")
    safetensors.torch.save_file(
        {"weight": torch.eye(4, 24), "bias": torch.zeros(4)}, "w.safetensors"
    )
    table, given = noisy_table(1200), ["--weights", "w.safetensors", "--model", "net.py:make"]
    given += ["--members", save(table[:200], Path("in.parquet")), "--non-members", "out"]
    save(table[200:], Path("out/train.parquet"))
    Path("out/Notes on it.txt").write_text("The digest covers every file.")
    first = AuditDocument(**cia.json("audit", *given, "--only", "loss", "--out", "run"))
    expected = [sha256("w.safetensors"), sha256("in.parquet")]
    Path("w.safetensors").unlink()
    trust.named.clear()
    again = AuditDocument(**cia.json(*printed(first)[0], "--only", "loss"))
    assert again.subject == first.subject
    assert [each.sha256 for each in first.subject.digests[:2]] == expected
    page = Path(first.report).read_text("utf-8")
    assert str(Path.cwd()) not in page
    if sys.platform == "linux":
        recipe = re.search(r">(find \. .*?)<", page)[1]
        summed = subprocess.check_output(["sh", "-c", recipe], cwd="out", text=True)
        assert summed.split()[0] == first.subject.digests[2].sha256


@pytest.mark.parametrize(
    ("weak", "strong"),
    [
        ("mia --method loss", "mia --method trajectory --fpr 0.1"),
        ("chain --mia grad --fpr 0.2", "chain --mia trajectory --sia trajectory --fpr 0.2"),
    ],
)
def test_a_weak_attack_names_the_strong_one(cia, memorised_run, weak, strong):
    words = words_of(
        cia.ok("attack", *weak.split(), "--run", memorised_run).stdout.splitlines()[-1]
    )
    assert words == ["attack", *strong.split(), "--run", str(memorised_run)]
    assert cia.json(*words)["stronger"] is None


def test_the_strong_attack_is_one_that_the_run_offers(cia):
    cia_cli.audit(predictions=outputs(leak=2), only="loss", out="run")
    weak = cia.json("attack", "mia", "--method", "loss", "--run", "run")
    assert cia.json(*words_of(weak["stronger"]))["mia"]["auc"]["low"] > weak["mia"]["auc"]["high"]


def test_a_group_column_gives_its_word():
    columns = [
        "patient_id",
        "PatientID",
        "person",
        "family",
        "users",
        "class",
        "id",
        "x_y",
        "größe",
    ]
    assert list(map(plural, columns)) == [
        *("patients", "patients", "people", "families", "users", "classes"),
        *["people or groups"] * 3,
    ]
