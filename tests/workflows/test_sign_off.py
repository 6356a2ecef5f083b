"""The positive control, the worst off, the report's first screen, and comparisons."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import cia_cli
from cia_cli.plugin import MembershipAttack, NotApplicableError
from cia_cli.schema.documents.audit import AuditDocument
from tests.samples import MEMORISING, QUICK, flags, noisy_table, save


def attack(name, code):
    return MembershipAttack(name=name, version="1", summary="", paper="", view="server", code=code)


def unable(context, candidates, options):
    raise NotApplicableError("It cannot read this model.", "Use another.")


@pytest.fixture
def unseen(unseen_run):
    return shutil.copytree(
        unseen_run, "unseen", ignore=shutil.ignore_patterns("*.html", "*audit.json")
    )


def test_an_attack_that_is_blind_passes_no_gate_and_the_verdict_says_so(cia, install, unseen):
    install(attack("blind", lambda context, candidates, options: [0] * len(candidates)))
    said = cia("audit", unseen, "--only", "blind", "--fail-above", "server.tpr=0.5")
    assert (said.exit_code, "Verdict: The audit could not see" in said.stdout) == (3, True)
    audit = AuditDocument(**cia.json("report", unseen))
    assert (audit.verdict, audit.severity, audit.server.control.outcome) == (
        "not tested",
        "unknown",
        "missed",
    )
    assert "Verdict: could not see" in Path(audit.report).read_text("utf-8")


def test_finding_nothing_passes_once_the_control_is_found_and_a_gap_is_named(install, unseen):
    install(attack("unable", unable))
    limit = {"server.tpr": 0.5}
    assert (
        cia_cli.audit(unseen, only="loss,unable", fail_above=limit).gate[0].outcome == "not judged"
    )
    audit = cia_cli.audit(
        unseen, only="loss,unable,trajectory", fail_above=limit | {"server.site-tpr": 0.5}
    )
    assert [each.outcome for each in audit.gate] == ["within", "within"]
    assert "a gap where unable could not work" in audit.gate[0].reason
    assert (audit.severity, audit.server.control.outcome) == ("none found", "found")
    assert audit.server.control.tpr.value > 0.5
    assert audit.adversaries[0].control.outcome == "found"
    assert "<b>The attacks are weak here.</b> With the server" in Path(audit.report).read_text(
        "utf-8"
    )


def linear():
    return nn.Linear(24, 4)


@pytest.mark.parametrize("model", ["narrow", f"{__file__}:linear"], ids=["narrow", "linear"])
def test_a_defence_gets_no_credit_where_the_attacks_find_little_without_it(memorised_run, model):
    noise = {"defence.client-noise": {"clip": 1, "noise": 0.3}, "federation.rounds": 1}
    source = {"data.source": str(memorised_run.parent / "data.parquet"), "model.name": model}
    run = cia_cli.train(settings=MEMORISING | noise | source).run
    audit = cia_cli.audit(run, trust=True, only="trajectory")
    assert audit.server.strongest.rates[0].tpr.value < 0.1
    is_blind = "weak-attacks" in {each.code for each in audit.caveats}
    assert is_blind == (audit.server.control.at_real_size < 0.2) == (model != "narrow")


def test_an_audit_that_no_attack_on_the_rounds_ran_in_vouches_for_nothing(unseen):
    assert cia_cli.audit(unseen, only="loss").severity == "unknown"


def test_coverage_is_the_share_of_the_trained_parameters_that_was_read(run):
    audit = cia_cli.audit(run, only="trajectory")
    assert 0.8 < audit.server.coverage < 1


def test_a_site_that_could_lie_on_either_side_says_how_many_records_it_needs(unseen):
    (judged,) = cia_cli.audit(unseen, only="trajectory", fail_above={"server.site-tpr": 0.03}).gate
    needed, have = re.search(
        r"about ([\d,]+) scored members in place of (\d+)", judged.reason
    ).groups()
    assert (judged.outcome, int(needed.replace(",", "")) > int(have)) == ("not judged", True)


@pytest.mark.slow
def test_people_are_recognised_if_they_took_part_and_at_chance_if_not():
    def audited(name, seed, rounds_of=None):
        table = noisy_table(900, seed).append_column("person", [np.arange(900) // 3])
        settings = QUICK | {
            "data.source": str(save(table, Path(f"{name}.parquet"))),
            "data.group_column": "person",
        }
        cia_cli.train(settings=settings, out=name)
        if rounds_of:
            shutil.rmtree(f"{name}/rounds")
            shutil.copytree(f"{rounds_of}/rounds", f"{name}/rounds")
        return cia_cli.audit(name, only="trajectory")

    leaking, unseen = audited("first", 0), audited("second", 1, rounds_of="first")
    assert leaking.server.person.auc.low > 0.8
    assert leaking.server.person.members == leaking.server.counts.members / 3
    assert unseen.server.person.auc.low < 0.5
    assert {3 * site.groups - site.members for site in leaking.server.sites} == {0}
    found = (
        f"Of 100 people in the training data, about {100 * leaking.server.person.tpr.value:.0f} "
    )
    assert found in Path(leaking.report).read_text("utf-8")


@pytest.mark.slow
def test_a_comparison_shows_what_differs_and_a_partial_audit_spares_the_full_one(cia, data):
    few = QUICK | {"shadows.count": 1, "membership.prediction.steps": 1, "training.local_epochs": 2}
    first = cia.json("audit", "--data", data, *flags(few), "--out", "it's")
    page = Path(first["report"]).read_text("utf-8")
    assert re.search(r"Only 2\d% of the 400 rows", page)
    assert "Chain accuracy</th>" not in page.partition('id="server"')[0]
    cia.ok(
        "audit", "--profile", "it's", "--defence", "dp-sgd", "--only", "trajectory", "--out", "dp"
    )
    comparison = "compare", "it's", "dp"
    compared = cia.json(*comparison)
    plain, defended = compared["runs"]
    adapted = cia.json("report", "dp")["defences"][0]["adapted"]
    assert set(plain["differences"]) == {"defence.dp-sgd", *adapted}
    assert plain["differences"]["defence.dp-sgd"] is None
    assert plain["auc"]["low"] > defended["auc"]["high"]
    assert "different attacks" in compared["warnings"][0]
    assert "What differs" in cia.ok(*comparison).stdout
    assert Path(compared["plot"]).read_bytes().startswith(b"\x89PNG")
    assert cia.json("audit", "it's", "--only", "loss")["report"] == "it's/partial-report.html"
    assert Path(first["report"]).read_text("utf-8") == page


def test_a_comparison_needs_two_runs_and_overwrites_only_a_picture(cia, run, unseen, data):
    assert "two different runs" in cia.refusal("compare", run, run)
    assert "not a PNG file" in cia.refusal("compare", run, unseen, "--out", data)


def test_an_interval_that_reaches_zero_gets_its_cause_and_the_records_that_would_settle_it():
    source = save(noisy_table(900), Path("data.parquet"))
    settings = MEMORISING | {"data.source": str(source), "split.test": 400, "split.members": 200}
    audit = cia_cli.audit(settings=settings | {"federation.rounds": 2}, only="trajectory")
    tpr = audit.server.strongest.rates[0].tpr
    assert (tpr.low < 0.05, tpr.value > 0.5) == (True, True)
    assert "About 736 non-members, in place of 400" in " ".join(audit.warnings)
