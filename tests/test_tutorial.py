"""Runs the tutorial's commands as they are printed, and checks what it says of them."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.documents.protect import ProtectDocument
from tests import pages

PAGE = "docs/tutorial.md"
NUMBER = r"\d[\d.]*"


def words_of(line):
    """As a shell splits them, with each `*` expanded."""
    words = shlex.split(line, comments=True)
    return [str(each) for word in words for each in (Path().glob(word) if "*" in word else [word])]


def wording(output):
    """Without the figures, the digests and the line breaks, which differ between machines."""
    return " ".join(re.sub(rf"confirmation-\w+|{NUMBER}", "#", output).split())


def follow(cia, monkeypatch):
    """Yields each command's words and output. A block of text quotes the command before it."""
    output = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", pages.text(PAGE), re.DOTALL):
        if language == "text":
            for quoted in block.split("...\n"):
                assert wording(quoted) in wording(output), output
            continue
        assert language == "sh"
        for line in pages.command_lines(block):
            program, *arguments = words = words_of(line)
            if program == "cia":
                result = cia(*arguments)
                assert result.exit_code == (3 if "# exits with 3" in line else 0), result.output
                output = result.stdout
            elif program == "python":
                pages.run_script(arguments, monkeypatch)
            else:
                assert program == "sha256sum"
                output = subprocess.check_output(words, text=True)
            yield words, output


def stored(document, path):
    return document.model_validate_json(Path(path).read_bytes())


def quoted(line_start):
    """The shares on that line of the page's outputs."""
    (line,) = re.findall(rf"^{line_start} .*", "".join(pages.blocks(PAGE, "text")), re.MULTILINE)
    return [float(each) / 100 for each in re.findall(rf"({NUMBER})%", line)]


@pytest.mark.slow
def test_the_tutorial_leads_from_a_leak_to_a_signed_pass(cia, monkeypatch):
    Path("examples").mkdir()
    shutil.copy(pages.ROOT / "examples" / "network.py", "examples")
    for words, output in follow(cia, monkeypatch):
        if "--data" in words:
            check_the_leak(stored(AuditDocument, "runs/first/audit.json"))
        elif "protect" in words:
            check_the_search(search := stored(ProtectDocument, "runs/search/protect.json"))
        elif "sha256sum" in words:
            digest = output.split()[0]

    with Path("clinics.csv").open(encoding="utf-8") as file:
        patients = [row["patient"] for row in csv.DictReader(file)]
    assert f"{len(patients):,} visits of {len(set(patients)):,} patients" in pages.text(PAGE)
    signed = stored(AuditDocument, Path(search.chosen.run) / "audit.json")
    outcomes = {each.figure: each.outcome for each in signed.gate}
    assert outcomes == {"server.tpr": "within", "accuracy": "within"}
    assert {each.status for each in signed.premises} <= {"known", "shown"}
    page = Path("to-sign.html").read_text("utf-8")
    assert page.count(">Pass.<") == 2
    for part in (digest, "European Data Protection Board", "Signature"):
        assert part in page


def check_the_leak(first):
    server = first.server.strongest
    found = server.rates[0].tpr.value
    assert (first.verdict, server.auc.low > 0.98, found > 0.85) == ("leak", True, True)
    # Another processor rounds otherwise, which can carry a few records over the threshold.
    assert [found] == pytest.approx(quoted("server"), abs=0.05)
    assert max(each.accuracy.low for each in first.server.sources_tried) > 0.9
    assert first.adversary("model").strongest.rates[0].tpr.high < 0.1
    sites = {site.name for site in first.server.breakdown.by_client if site.fpr}
    assert sites == {"Ash", "Birch", "Cedar", "Elm"}
    assert len(Path("riskiest.csv").read_text().splitlines()) == first.rows_trained + 1
    page = Path(first.report).read_text("utf-8")
    assert ("Birch" in page, "By round" in page) == (True, True)


def check_the_search(search):
    chosen = search.chosen
    assert (chosen.defence, chosen.rests_on) == ("dp-sgd", "guarantee")
    (epsilon,) = re.findall(rf"Its epsilon is ({NUMBER})", pages.text(PAGE))
    assert chosen.guarantee.epsilon == pytest.approx(float(epsilon), abs=0.05)
    accuracies = [each.metrics["accuracy"].value for each in (search.undefended, chosen)]
    assert accuracies == pytest.approx(quoted("accuracy"), abs=0.05)
    leaks = [each.leakage["server.tpr"].value for each in (search.undefended, chosen)]
    assert leaks == pytest.approx(quoted(r"server\.tpr"), abs=0.05)
    page = Path(search.report).read_text("utf-8")
    assert (">Pass.<" in page, "Chosen by a search" in page) == (True, True)
    assert Path(search.profile).samefile("runs/search/profile.toml")
    assert "PrivacyEngine" in Path("runs/search/own_stack.py").read_text("utf-8")
