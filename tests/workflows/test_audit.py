import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from cia_cli import attack_chain, audit, train
from cia_cli.base.progress import silent
from cia_cli.plugin import MembershipAttack
from cia_cli.schema.registry import installed
from cia_cli.sources.opening import open_case
from tests.samples import MEMORISING, QUICK, flags
from tests.user_models import reference

ABOUT = {"version": "1", "summary": "A test.", "paper": "None"}


def by_name(document):
    return {adversary.name: adversary for adversary in document.adversaries}


@pytest.fixture(scope="module")
def audited(memorised_run):
    return audit(memorised_run)


def test_each_adversary_tries_the_attacks_that_its_view_allows(audited):
    tried = {name: {t.method for t in each.tried} for name, each in by_name(audited).items()}
    assert tried["model"] == {"prediction", "grad", "loss", "lira", "rmia", "outputs"}
    assert tried["participant"] == tried["model"] | {"trajectory-participant"}
    assert tried["aggregate"] == tried["model"] | {"trajectory-aggregate"}
    assert tried["server"] == tried["aggregate"] | {"trajectory", "trajectory-plain", "fedmia"}
    assert [each.verdict for each in (audited, *audited.adversaries)] == ["leak"] * 5
    assert audited.skipped == []
    counts = {name: each.counts.members for name, each in by_name(audited).items()}
    assert counts["participant"] < counts["server"] == counts["model"] == 300


def test_its_figures_are_those_of_the_single_commands(audited, memorised_run):
    server = by_name(audited)["server"]
    alone = attack_chain(server.strongest.method, server.source.method, run=memorised_run, fpr=0.01)
    at = server.strongest.rates[0]
    assert (at.tpr, at.fpr, server.strongest.auc) == (alone.mia.tpr, alone.mia.fpr, alone.mia.auc)
    assert (at.chain_accuracy, at.chain_recall) == (alone.chain.accuracy, alone.chain.recall)
    assert server.source == alone.sia
    assert alone in audited.attacks
    assert {document.attack for document in audited.attacks} == {"mia", "sia", "chain"}


def test_a_rate_that_cannot_be_set_is_null_with_the_records_that_it_needs(audited):
    at = json.loads(audited.model_dump_json())["adversaries"][3]["strongest"]["rates"][1]
    assert (at["fpr_target"], at["calibration_needed"]) == (0.001, 999)
    assert at["tpr"] is at["chain_accuracy"] is at["chain_recall"] is None


def test_the_breakdowns_agree_with_the_whole(audited):
    for adversary in audited.adversaries:
        parts, whole = adversary.breakdown, adversary.strongest.rates[0].tpr
        for groups in (parts.by_client, parts.by_class):
            # Each is under the attack that does best on it.
            assert sum(group.members for group in groups) >= adversary.counts.members
            assert max(group.tpr.high for group in groups) >= whole.value
        assert adversary.worst_site in parts.by_client
        assert (parts.by_round[0].round, parts.by_round[-1].round) == (1, 12)
        assert parts.by_round[-1].tpr == whole
    first, *_, last = by_name(audited)["model"].breakdown.by_round
    assert first.auc.high < last.auc.low


def test_no_group_is_small_enough_to_single_out_a_record(data):
    many = {"data.source": str(data), "federation.clients": 8, "federation.partition": "iid"}
    document = audit(settings=QUICK | many, only="loss")
    groups = document.adversaries[0].breakdown.by_client
    assert groups[-1].name is None
    assert min(group.members for group in groups) >= 10


def test_under_one_attack_the_groups_add_up_to_the_whole(memorised_run):
    holder = audit(memorised_run, only="loss").adversaries[0]
    for groups in (holder.breakdown.by_client, holder.breakdown.by_class):
        found = sum(group.members * group.tpr.value for group in groups)
        assert found == pytest.approx(holder.strongest.rates[0].tpr.value * holder.counts.members)


def test_the_strongest_attack_is_chosen_on_the_select_records_alone(memorised_run, install):
    case = open_case(memorised_run, None, None, silent)

    def knowing(role):
        known = case.dataset.records[case.rows(role, member=True)].hashes
        return MembershipAttack(
            name=role, code=lambda _, records, __: np.isin(records.hashes, known), **ABOUT
        )

    install(knowing("evaluate"), knowing("select"))
    document = audit(memorised_run, only=["evaluate,select"], fail_above={"model.auc": 0.9})
    holder = by_name(document)["model"]
    assert (holder.strongest.method, holder.strongest.auc.value) == ("select", 0.5)
    # The attack that was passed over still counts.
    assert (holder.verdict, holder.shown_by) == ("leak", ["evaluate", "select"])
    assert document.gate[0].outcome == "above"
    assert any("evaluate beat select" in warning for warning in document.warnings)


@pytest.mark.slow
def test_finding_nothing_says_what_was_tried_and_what_was_missed(cia, unseen_run):
    shown = cia.ok("audit", unseen_run, "--skip", "prediction").stdout
    page = (unseen_run / "report.html").read_text("utf-8")
    assert re.search(r"Tried trajectory, .*fedmia.*AUC of up to 0\.5.*have been missed", page)
    for words in (shown, page):
        assert "found no leak" in words
        assert re.search(
            r"Of 100 records .*, up to \d might still be recognised by a server", words
        )
        assert "Skipped: prediction (left out by --skip)" in words
        assert not re.search(r"\b(safe(?!tensors)|secure\b(?! aggregation))", words, re.IGNORECASE)


def test_under_secure_aggregation_source_inference_is_not_tested(cia, data):
    command = ["--data", data, *flags(QUICK), "--defence", "secure-aggregation", "--out", "run"]
    document = cia.json("audit", *command, "--only", "loss,trajectory,trajectory-aggregate")
    assert [each["source"] for each in document["adversaries"]] == ["not tested"] * 4
    assert {each["attack"] for each in document["attacks"]} == {"mia"}
    server = document["adversaries"][3]
    assert (server["verdict"], server["strongest"]) == ("not tested", None)
    withheld = {(s["kind"], s["name"]) for s in document["skipped"] if "withholds" in s["reason"]}
    assert withheld == {
        (s["kind"], s["name"]) for s in document["skipped"] if s["view"] == "server"
    }
    assert withheld > {("membership", "trajectory"), ("source", "trajectory"), ("source", "loss")}
    page = Path(document["report"]).read_text("utf-8")
    assert "(source inference): not tested" in page
    assert "withholding the single updates" in page


@pytest.mark.slow
def test_dp_sgd_keeps_every_attack_under_its_epsilon_and_without_noise_it_does_not(memorised_run):
    settings = MEMORISING | {
        "data.source": str(memorised_run.parent / "data.parquet"),
        "model.name": reference("wide"),
        "federation.rounds": 4,
        "training.local_epochs": 2,
        "training.learning_rate": 0.02,
        "shadows.count": 2,
        "attack.participant": "0",
    }

    def largest_epsilon(document):
        assert document.skipped == []
        return max(t.empirical_epsilon for each in document.adversaries for t in each.tried)

    noised = audit(settings=settings | {"defence.dp-sgd.epsilon": 1})
    promised = noised.defences[0].guarantee.epsilon
    assert largest_epsilon(noised) <= promised <= 1
    assert largest_epsilon(audit(settings=settings | {"defence.dp-sgd.noise": 0})) > 2 * promised


def test_an_attack_that_does_not_apply_is_skipped_with_the_reason(cia, data):
    two = [*flags(QUICK), "--data", data, "--clients", 2, "--only", "fedmia", "--only", "loss"]
    skipped = {each["name"]: each for each in cia.json("audit", *two)["skipped"]}
    assert "at least 3" in skipped["fedmia"]["reason"]
    assert skipped["grad"]["reason"] == "not among --only"


def test_a_failing_plugin_is_named_and_the_others_still_run(cia, run, install):
    install(MembershipAttack(name="broken", code=lambda *_: 1 / 0, **ABOUT))
    result = cia("audit", run, "--only", "broken,loss")
    assert result.exit_code == 1
    assert (
        "Failed: broken (The membership attack 'broken' failed: ZeroDivisionError" in result.stdout
    )
    assert re.search(r"\nserver .* loss +0\.\d", result.stdout)
    (judged,) = audit(run, only="broken,trajectory", fail_above={"server.auc": 1}).gate
    assert "the attack broken failed" in judged.reason


def test_a_plugin_that_did_not_load_keeps_the_gate_shut(cia, run, monkeypatch):
    monkeypatch.setattr(installed(), "problems", ["The plugin x failed to load."])
    said = cia("audit", run, "--only", "trajectory", "--fail-above", "server.auc=1")
    assert (said.exit_code, "since a plugin failed" in said.stdout) == (3, True)


def test_a_damaged_run_gets_no_verdict(cia, run):
    file = run / "rounds/0002/update-0001.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert "checksum" in cia.refusal("audit", run, "--only", "loss,trajectory")
    assert not (run / "report.html").exists()


def test_with_a_run_data_says_where_it_moved(cia, run, data):
    moved = shutil.move(data, "moved.parquet")
    assert cia.json("audit", run, "--only", "loss", "--data", moved)["run"] == str(run)


def test_resuming_finishes_the_training_first(cia, data):
    train(settings=QUICK | {"data.source": str(data)}, out="run")
    Path("run/rounds/0003/round.json").unlink()
    document = cia.json("audit", "--resume", "--out", "run", "--only", "loss")
    assert document["adversaries"][0]["breakdown"]["by_round"][-1]["round"] == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "trajectroy"], "Did you mean 'trajectory'"),
        (["--only", "loss", "--skip", "loss"], "No membership attack is left"),
        (["--fail-above", "sever.tpr=0.1"], "Did you mean 'server'"),
        (["--fail-above", "server.tpr@0.05=0.1"], "tpr@0.01"),
        (["--fail-above", "server.tpr=5"], "between 0 and 1"),
        (["--fail-above", "server.tpr=nan"], "between 0 and 1"),
        (["--fail-above", "server.tpr"], "gives no number"),
        (["--fail-above", "server.epsilon=1"], "from below"),
        (["nowhere"], "no run at nowhere"),
        ([""], "name is empty"),
        (["nowhere", "--profile", "digits"], "are for training"),
    ],
)
def test_bad_options_are_refused_before_any_training(cia, arguments, words):
    assert words in cia.refusal("audit", *arguments)
    assert not Path("runs").exists()
