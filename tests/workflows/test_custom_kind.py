"""examples/label_inference.py adds a kind of attack."""

import shutil
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "label_inference.py"
ATTACK = ("attack", "custom", "--method", "highest-output", "--plugin", EXAMPLE)


def test_it_finds_memorised_labels_and_is_at_chance_on_records_that_never_trained(
    cia, memorised_run, unseen_run
):
    found, unseen = (cia.json(*ATTACK, "--run", run) for run in (memorised_run, unseen_run))
    assert (found["attack"], found["kind"], found["leak"], unseen["leak"]) == (
        "custom",
        "label",
        True,
        False,
    )
    assert found["figures"]["Right on members"]["low"] > 0.9
    assert "Right on outsiders" in cia.ok(*ATTACK, "--run", memorised_run).stdout


def test_the_audit_runs_it_and_counts_it_in_the_verdict(cia, memorised_run):
    run = shutil.copytree(memorised_run, "run", ignore=shutil.ignore_patterns("*audit.json"))
    said = cia.ok("audit", run, "--only", "label", "--plugin", EXAMPLE).stdout
    assert "Verdict: This training leaks" in said
    assert "It names the label of" in said
    # The stored audit needs the plugin no longer.
    audit = cia.json("report", run)
    assert [each["shown_by"] for each in audit["adversaries"]] == [["label highest-output"]] * 4
    assert "Right on members" in Path(audit["report"]).read_text("utf-8")


def test_its_name_and_options_are_checked(cia, run):
    assert "Unknown custom attack" in cia.refusal(*ATTACK[:4], "--run", run)
    wrong = ("--set", "custom.highest-output.size=3")
    assert "Unknown key 'custom.highest-output.size'" in cia.refusal(*ATTACK, "--run", run, *wrong)


def test_a_built_in_kind_cannot_be_replaced(cia):
    Path("clash.py").write_text(EXAMPLE.read_text().replace('kind = "label"', 'kind = "source"'))
    assert (
        "built-in kind named source" in cia.json("plugins", "--plugin", "clash.py")["problems"][0]
    )
