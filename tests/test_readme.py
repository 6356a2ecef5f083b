"""Runs the commands of the README, which include two examples, and the code of the API's page."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import peft
import pytest
import transformers

from cia_cli.schema.documents.audit import AuditDocument
from tests import hub_models
from tests.samples import flags, save

ROOT = Path(__file__).parents[1]
# tests/test_install.py covers installing.
NOT_RUN = [["pip", "install", "."], ["make", "test"]]
FEWER = {"shadows.count": 2} | {
    f"membership.trajectory-{view}.{records}": 40
    for view in ("aggregate", "participant")
    for records in ("null_records", "known_members")
}
# The same commands, with less of what only takes time.
SHORTER = {
    "audit": ["--rounds", 6, "--skip", "prediction", *flags(FEWER)],
    "audit --model": ["--rounds", 1, "--set", "attack.participant=0"],
    "audit --data": ["--rounds", 6, "--set", "attack.participant=Ash"],
    "attack property": ["--model", "narrow", "--rounds", 120],
    "attack reconstruct": ["--set", "reconstruction.inversion.iterations=20"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def save_an_adapter(base):
    texts = hub_models.texts(200, 1).drop_columns("label")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    hub_models.fine_tune(model, texts[:40], 0.01, epochs=12).save_pretrained("my-adapter")
    for name, part in (("train", texts[:40]), ("held-out", texts[40:])):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, part.to_pylist())))


def tpr(audit):
    return audit.server.strongest.rates[0].tpr.value


@pytest.mark.slow
def test_the_readmes_commands(cia, monkeypatch):
    save(hub_models.texts(120), Path("tweets.parquet"))
    text = "".join(blocks("README.md", "sh"))
    lines = text.replace("hf:distilbert/distilgpt2", hub_models.gpt(Path("gpt"))).splitlines()
    save_an_adapter("gpt")
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    said = {}
    for program, *arguments in (each for each in commands if each not in NOT_RUN):
        if program == "cia":
            name = " ".join(arguments[:2])
            said[name] = cia.json(*arguments, *SHORTER.get(name, ()))
        else:
            assert program == "python"
            monkeypatch.setattr(sys, "argv", arguments)
            said[arguments[0]] = runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")

    assert said["audit --model"]["quality"] == "token accuracy"
    assert said["attack extract"]["run"] == said["audit --model"]["run"]
    released = AuditDocument(**said["audit --weights"])
    (change,) = (each for each in released.widest.tried if each.method == "weight-change")
    assert (released.verdict, change.auc.low > 0.7) == ("leak", True)
    digits = AuditDocument(**said["audit"])
    assert (digits.verdict, digits.warnings) == ("leak", [])
    assert [each.name for each in digits.skipped] == ["prediction"]
    assert (digits.server.strongest.auc.low > 0.99, tpr(digits) > 0.85) == (True, True)
    assert said["attack chain"]["run"] == digits.run
    embedding = said["attack embedding"]["embedding"]
    assert (embedding["recall"]["value"], embedding["precision"]["low"] > 0.85) == (1, True)
    assert said["attack property"]["property"]["auc"]["low"] > 0.85
    clinics = AuditDocument(**said["audit --data"])
    assert {site.name for site in clinics.server.breakdown.by_client if site.fpr} == {
        *("Ash", "Birch", "Cedar", "Elm")
    }
    assert (clinics.server.strongest.auc.low > 0.98, tpr(clinics) > 0.85) == (True, True)
    assert len(Path("top.csv").read_text().splitlines()) == clinics.rows_trained + 1
    assert "Birch" in Path(clinics.report).read_text("utf-8")
    assert said["examples/plain_loop.py"]["audit"].server.strongest.auc.low > 0.7


@pytest.mark.slow
def test_the_figures_that_the_readme_quotes_for_the_digits(cia):
    """They are those of trajectory-aggregate, and the digits are fewer than --quick samples."""
    quoted = " ".join((ROOT / "README.md").read_text("utf-8").split())
    sentence = r"recognises ([\d.]+)% .*? accusing ([\d.]+)% .*? traces ([\d.]+)% of them"
    expected = [float(each) for each in re.search(sentence, quoted).groups()]
    only = ("--only", "trajectory,trajectory-aggregate")
    server = AuditDocument(**cia.json("audit", "--quick", *only)).server
    (at,) = (each.rates[0] for each in server.tried if each.method == "trajectory-aggregate")
    found, accused, traced = (100 * each.value for each in (at.tpr, at.fpr, at.chain_recall))
    assert server.strongest.found >= at.tpr.value
    # Another processor rounds otherwise, which can carry a few records over the threshold.
    assert [found, traced] == pytest.approx(expected[::2], abs=4)
    assert accused == pytest.approx(expected[1], abs=0.6)


def test_the_python_pages_example():
    names = {}
    exec(blocks("docs/python.md", "python")[0], names)
    assert names["result"].chain.accuracy is not None
    assert Path(names["audit"].report).exists()
