"""Runs the commands of the README, which include an example, and the code of the API's page."""

import json
import re
import shlex
from pathlib import Path

import peft
import pytest
import transformers

from cia_cli.schema.documents.audit import AuditDocument
from tests import hub_models, pages
from tests.samples import flags, save

# tests/test_install.py covers installing.
NOT_RUN = [["pip", "install", "."], ["make", "test"]]
FEWER = {"shadows.count": 2} | {
    f"membership.trajectory-{view}.{records}": count
    for view in ("aggregate", "participant")
    for records, count in (("null_records", 40), ("known_members", 0))
}
# The same commands, with less of what only takes time.
SHORTER = {
    "audit": ["--rounds", 6, "--skip", "prediction", *flags(FEWER)],
    "audit --model": ["--rounds", 1, "--set", "attack.participant=0"],
    "attack property": ["--model", "narrow", "--rounds", 120],
    "attack reconstruct": ["--set", "reconstruction.inversion.iterations=20"],
}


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
    text = "".join(pages.blocks("README.md", "sh"))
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
            said[arguments[0]] = pages.run_script(arguments, monkeypatch)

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
    assert said["examples/plain_loop.py"]["audit"].server.strongest.auc.low > 0.7


@pytest.mark.slow
def test_the_figures_that_the_readme_quotes_for_the_digits(cia):
    """They are those of trajectory-aggregate, and the digits are fewer than --quick samples."""
    quoted = " ".join(pages.text("README.md").split())
    summary = (
        r"trajectory-aggregate ([\d.]+) ([\d.]+)% .*? about (\d+) can be .*? accuses about (\d+)"
    )
    area, share, of_100, wrongly = map(float, re.search(summary, quoted).groups())
    only = ("--only", "trajectory,trajectory-aggregate")
    server = AuditDocument(**cia.json("audit", "--quick", *only)).server
    (attack,) = (each for each in server.tried if each.method == "trajectory-aggregate")
    at = attack.rates[0]
    found, accused, traced = (100 * each.value for each in (at.tpr, at.fpr, at.chain_recall))
    assert server.strongest.found >= at.tpr.value
    # Another processor rounds otherwise, which can carry a few records over the threshold.
    assert [found, found, traced] == pytest.approx([share, of_100, share], abs=4)
    assert accused == pytest.approx(wrongly, abs=0.6)
    assert attack.auc.value == pytest.approx(area, abs=0.005)


def test_the_python_pages_example():
    names = {}
    exec(pages.blocks("docs/python.md", "python")[0], names)
    assert names["result"].chain.accuracy is not None
    assert Path(names["audit"].report).exists()
