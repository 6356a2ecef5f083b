"""What must hold of the verdict on any figures and any answers to the premises."""

from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cia_cli import InputError
from cia_cli.reports import wording
from cia_cli.schema.documents.audit import AdversaryResult, AtRate, Findings, Trial
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.premises import Premise, PremiseName, Status
from cia_cli.schema.specs import HOLDS, MAY_USE
from cia_cli.verdict.gate import judge
from cia_cli.verdict.leaks import concluded
from cia_cli.verdict.limits import Limit
from cia_cli.verdict.premises import FACTS, checked_facts, settled
from cia_cli.verdict.severity import severity

VIEWS, NAMES = list(MAY_USE), [name for name in get_args(PremiseName) if name != "privacy"]
MANY = settings(max_examples=120)


def around(value):
    return Figure(value=value, low=max(value - 0.02, 0), high=min(value + 0.02, 1))


@st.composite
def trials(draw):
    """One for each view. A TPR far above the rate beats chance, as it would in an audit."""
    found = {view: draw(st.sampled_from([0.01, 0.015, 0.06, 0.2, 0.7])) for view in VIEWS}
    return {
        view: Trial(
            method=f"on-{view}",
            view=view,
            auc=around(0.5 + tpr / 2),
            rates=[AtRate(fpr_target=0.01, calibration_needed=99, tpr=around(tpr))],
            empirical_epsilon=0,
            strength=None,
            roc=[],
            p_value=1e-6 if tpr > 0.05 else 0.3,
        )
        for view, tpr in found.items()
    }


@st.composite
def answers(draw):
    """Mostly a whole set that holds, or a pass would hardly ever be tried."""
    unanswered = draw(st.sets(st.sampled_from(NAMES), max_size=1))
    further = st.builds(
        Premise,
        name=st.sampled_from(get_args(PremiseName)),
        status=st.sampled_from(get_args(Status)),
        cause=st.just("of a check"),
        adversaries=st.lists(st.sampled_from(VIEWS), min_size=1, unique=True).map(tuple),
        vouch=st.sampled_from([None, *FACTS]),
    )
    shown = [Premise.of(name, "shown", "of a source") for name in NAMES if name not in unanswered]
    return draw(st.permutations(shown + draw(st.lists(further, max_size=3))))


facts = st.frozensets(st.sampled_from(list(FACTS)))
limits = st.sampled_from([0.02, 0.05, 0.1, 0.5, 1])


def findings_of(by_view, answered, vouched):
    adversaries = []
    for place, (name, usable) in enumerate(MAY_USE.items()):
        # One attack's trials differ a little from one adversary to the next.
        tried = [by_view[view].model_copy(update={"strength": place}) for view in usable]
        adversaries.append(AdversaryResult(name=name, strongest=tried[-1], tried=tried))
    return concluded(
        Findings(
            adversaries=adversaries,
            premises=settled(answered, VIEWS, vouched),
            **{"attacks": [], "skipped": [], "defences": [], "delta": 1e-5, "participant": "0"},
            train_accuracy=around(0.9),
            test_accuracy=around(0.8),
        )
    )


def outcome(findings, view, limit):
    return judge(Limit.named(f"{view}.tpr", limit), findings).outcome


def is_closed(name, view, answered, vouched):
    """The rule as the docs state it."""
    own = [each for each in answered if each.name == name and view in each.adversaries]
    for each in own or [Premise.of(name, "open", "")]:
        unproved = each.status in ("open", "vouched") and (each.vouch or name) not in vouched
        if each.status == "failed" or unproved:
            return False
    return True


@MANY
@given(trials(), answers(), facts, limits)
def test_a_gate_passes_exactly_if_the_figure_is_low_and_each_premise_closed(
    by_view, answered, vouched, limit
):
    findings = findings_of(by_view, answered, vouched)
    for view in VIEWS:
        above = max(trial.rates[0].tpr.high for trial in findings.adversary(view).tried) > limit
        closed = all(is_closed(name, view, answered, vouched) for name in NAMES)
        expected = "above" if above else "within" if closed else "not judged"
        assert outcome(findings, view, limit) == expected


@MANY
@given(trials(), answers(), facts)
def test_a_wider_view_never_finds_less(by_view, answered, vouched):
    findings = findings_of(by_view, answered, vouched)
    model, participant, aggregate, server = (a.strongest.found for a in findings.adversaries)
    # Figures at chance are not ranked.
    assert model <= max(min(participant, aggregate), 0.05)
    assert max(participant, aggregate) <= max(server, 0.05)


@MANY
@given(trials(), answers(), facts)
def test_a_difference_is_no_leak_if_the_sets_or_the_people_may_explain_it(
    by_view, answered, vouched
):
    findings = findings_of(by_view, answered, vouched)
    for each in findings.adversaries:
        held = {*HOLDS[each.name]}
        own = [(p.name, p.status) for p in answered if held & {*p.adversaries}]
        explained = ("non-members", "failed") in own
        explained |= not all(is_closed("independence", view, answered, vouched) for view in held)
        stands_out = any(by_view[view].p_value < 0.01 for view in held)
        assert (each.verdict == "leak") == (stands_out and not explained)
        assert each.withheld == (stands_out and explained)


@MANY
@given(trials(), answers(), facts, limits)
def test_the_stored_document_gives_the_same_verdict_and_no_banner_belies_it(
    by_view, answered, vouched, limit
):
    findings = findings_of(by_view, answered, vouched)
    again = concluded(Findings.model_validate_json(findings.model_dump_json()))
    assert again == findings
    shuffled = findings_of(by_view, answered[::-1], vouched)
    gate = [judge(Limit.named("server.tpr", limit), findings)]
    assert (severity(shuffled), outcome(shuffled, "server", limit)) == (
        severity(findings),
        gate[0].outcome,
    )
    if severity(findings) == "none found":
        assert outcome(findings, "server", 1) == "within"
    if gate[0].outcome != "within":
        banner = f"{wording.headline(findings, gate)} {wording.verdict(findings, gate)}"
        assert "no leak" not in banner.lower()


@MANY
@given(trials(), answers(), facts)
def test_an_epsilon_passes_only_on_the_premise_privacy(by_view, answered, vouched):
    findings = findings_of(by_view, answered, vouched)
    asked = any(each.name == "privacy" for each in answered)
    closed = asked and all(is_closed("privacy", view, answered, vouched) for view in VIEWS)
    assert (judge(Limit.named("epsilon", 8), findings).outcome == "within") == closed


def test_an_unknown_fact_is_refused_with_the_nearest():
    assert checked_facts("members, no-base") == {"members", "no-base"}
    with pytest.raises(InputError, match="Did you mean 'members'"):
        checked_facts(["membres"])
