"""Tables of predictions: no accusation without a leak, and no pass that they cannot prove."""

from pathlib import Path

import numpy as np
import pytest

from cia_cli import audit
from tests.handover.sources import coin_flips, table

TENTH, BY_SITE = {"model.tpr": 0.1}, {"data.client_column": "site"}


def flips(*shape, **more):
    return coin_flips(np.random.default_rng(0), *shape, **more)


def audited(columns, settings=None, **more):
    return audit(predictions=table(**columns), settings=settings, **more)


def unmet(result):
    return {each.name: each.status for each in result.unmet("model")}


def test_a_table_without_a_leak_passes_once_the_members_are_vouched_for(cia):
    command = "audit", "--predictions", table(**flips(3000)), "--fail-above", "model.tpr=0.1"
    first = cia(*command)
    assert (first.exit_code, "add --vouch members." in first.stdout) == (3, True)
    assert "Verdict: The gate is not passed." in first.stdout
    assert "Verdict: gate not passed" in next(Path("runs").glob("*/report.html")).read_text()
    second = cia.json(*command, "--vouch", "members")
    assert (second["gate"][0]["outcome"], second["severity"]) == ("within", "none found")
    assert {each["name"]: each["status"] for each in second["premises"]} == {
        **dict.fromkeys(["model", "view"], "known"),
        **dict.fromkeys(["non-members", "independence", "power", "size"], "shown"),
        "members": "vouched",
    }
    assert "Vouched for by the user, and not checked: members" in Path(second["report"]).read_text()


def test_a_site_of_easy_records_is_no_leak_and_one_that_leaks_is():
    columns = flips(12_000, easy_share=0.2)
    easy = audited(columns, BY_SITE, only="loss")
    (clinic,) = (site for site in easy.widest.sites if site.name == "clinic")
    assert (easy.verdict, clinic.own_threshold, clinic.tpr.value < 0.05) == (
        "no evidence",
        True,
        True,
    )
    exposed = (columns["site"] == "clinic") * columns["member"] * (2 * columns["label"] - 1)
    columns["logit"] += 5 * exposed
    leaking = audited(columns, BY_SITE, only="loss", fail_above={"model.site-tpr": 0.3})
    assert (leaking.verdict, leaking.gate[0].outcome) == ("leak", "above")
    assert leaking.widest.worst_site.name == "clinic"
    assert leaking.widest.worst_site in leaking.widest.breakdown.by_client


@pytest.mark.parametrize("hidden", [False, True], ids=["a column", "copies"])
def test_a_person_counts_once(hidden):
    columns = flips(250, 12, gain=0.1)
    if hidden:
        columns = {name: np.repeat(each[::12], 12) for name, each in columns.items()}
        del columns["patient_id"]
    by_people = audited(columns, only="loss")
    by_rows = audited(
        {name: each for name, each in columns.items() if name != "patient_id"},
        {"predictions.exact": True},
        only="loss",
    )
    by_people, by_rows = (each.widest.strongest for each in (by_people, by_rows))
    assert by_people.auc.high - by_people.auc.low > 2 * (by_rows.auc.high - by_rows.auc.low)
    assert by_people.p_value > 0.05 > by_rows.p_value


def test_a_difference_is_no_leak_while_a_column_may_name_people():
    columns, ungrouped = flips(600, 5, gain=1), {"data.group_column": ""}
    doubted = audited(columns, ungrouped, only="loss")
    assert (doubted.verdict, doubted.widest.withheld) == ("not tested", True)
    assert "--group-column patient_id" in doubted.unmet("model", "independence")[0].remedy
    assert audited(columns, ungrouped, only="loss", vouch="independence").verdict == "leak"


def test_vouching_does_not_close_people_on_both_sides():
    columns = flips(600, 5) | {"member": np.arange(3000) % 2}
    settings = {"data.group_column": "patient_id"}
    result = audited(columns, settings, only="loss", vouch="independence")
    assert unmet(result)["independence"] == "failed"


def test_copies_of_members_among_the_non_members_pass_no_gate():
    columns = flips(3000)
    members = np.flatnonzero(columns["member"])[:200]
    columns = {name: np.r_[each, each[members]] for name, each in columns.items()}
    columns["member"][3000:] = 0
    result = audited(columns, fail_above=TENTH, vouch="members,non-members")
    assert (result.gate[0].outcome, unmet(result)) == ("not judged", {"non-members": "failed"})


def test_a_gap_that_references_could_widen_passes_no_gate_without_them():
    columns = flips(4000, gain=0.4)
    alone = audited(columns, fail_above=TENTH, vouch="members")
    assert (alone.gate[0].outcome, unmet(alone)) == ("not judged", {"power": "open"})
    sign, rng = 2 * columns["label"] - 1, np.random.default_rng(1)
    sound = sign * columns["logit"] - 0.4 * columns["member"] + rng.normal(size=4000)

    def doubt(margins):
        result = audited(columns | {"ref1_logit": sign * margins}, only="loss,lira,rmia,outputs")
        return " ".join(each.cause for each in result.unmet("model", "power"))

    assert doubt(sound) == ""
    assert "trained on these rows" in doubt(sound + 0.6)
    assert "the same rows hard" in doubt(rng.permutation(sound))


def test_members_that_may_be_diluted_pass_only_a_limit_that_allows_for_it():
    columns = flips(4000)
    trained = columns["member"] * (np.arange(4000) % 8 == 0)
    columns["logit"] += 5 * trained * (2 * columns["label"] - 1)
    result = audited(columns, fail_above={"model.tpr": 0.3})
    assert (result.verdict, result.gate[0].outcome) == ("leak", "not judged")
    assert unmet(result) == {"members": "open"}


def test_labels_that_are_the_models_own_answers_pass_no_gate():
    columns = flips(2000)
    columns["label"] = (columns["logit"] > 0).astype(int)
    assert unmet(audited(columns, only="loss"))["model"] == "open"


def test_non_members_from_another_site_raise_no_leak():
    columns = flips(2000, gain=1)
    columns["site"] = np.where(columns["member"], "east", "west")
    result = audited(columns, BY_SITE, only="loss")
    assert (result.verdict, unmet(result)["non-members"]) == ("not tested", "failed")


def test_a_leak_that_is_real_and_faint_is_of_low_severity():
    result = audited(flips(120_000, gain=0.03), only="loss")
    assert (result.verdict, result.severity) == ("leak", "low")


def test_too_few_non_members_leave_size_open():
    assert unmet(audited(flips(300), only="loss"))["size"] == "open"
