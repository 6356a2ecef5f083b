"""What an audit's own findings say against taking them at face value."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cia_cli.base.errors import listed
from cia_cli.kinds.audit.control import LITTLE
from cia_cli.kinds.audit.effort import for_more_own
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Findings
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.registry import installed
from cia_cli.sources.case import reads_change
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.thresholds import calibration_to_settle
from cia_cli.verdict.leaks import beats_chance


def about_findings(case: RunCase, findings: Findings) -> Iterator[Caveat]:
    yield from _about_the_threshold(case, findings.adversaries)
    # Members that stand out at a site without non-members of its own may merely be easy.
    sites = (site for each in findings.adversaries for site in each.sites if site.p_value is None)
    names = sorted({site.title for site in sites if site.tpr.low > 2 * RATES[0]})
    trials = (trial for adversary in findings.adversaries for trial in adversary.tried)
    if names and not any(beats_chance(findings, trial) for trial in trials):
        yield Caveat.of(
            "site-without-non-members",
            f"There are no non-members of {listed(names)}, so a high figure there may also mean "
            "that its records are easy. Give the non-members the column of sites too.",
        )
    on_change = {spec.name for spec in installed().specs if reads_change(spec)}
    trials = (t for a in findings.adversaries for t in a.tried if t.method in on_change)
    if any(beats_chance(findings, each) for each in trials) and (remedy := for_more_own(case)):
        yield Caveat.of(
            "more-own-records",
            f"The attack on the change had {len(case.truth.rows('fit', member=False)):,} records "
            f"of its own to compare with. With more, it would find more members. {remedy}",
        )
    if findings.embeddings:
        yield Caveat.of(
            "embedding",
            "A server can read the embedding's rows too, and with each client's update it learns "
            "whose words they are. Its figures are for whole records, and do not count words.",
        )
    yield from _about_blindness(findings.adversaries)
    yield from _about_the_choice(findings.adversaries)
    yield from _about_owners(case, findings.adversaries)


def _about_blindness(adversaries: Sequence[AdversaryResult]) -> Iterator[Caveat]:
    expected = ((each.name, each.control.at_real_size) for each in adversaries)
    if blind := {name: tpr for name, tpr in expected if tpr is not None and tpr < LITTLE}:
        views = f"the {listed(list(blind))} view{'s' * (len(blind) > 1)}"
        yield Caveat.of(
            "weak-attacks",
            f"With {views}, the attacks find little here even without a defence: at most about "
            f"{max(*blind.values(), RATES[0]):.0%} of the members, at the clients' real size. So "
            "a low figure comes from the model and its recipe, and is no guarantee. A better "
            "attack may find far more, and only an epsilon bounds that.",
        )


def _about_the_threshold(case: RunCase, adversaries: Sequence[AdversaryResult]) -> Iterator[Caveat]:
    at = (each.strongest.rates[0] for each in adversaries if each.strongest)
    have, needed = len(case.truth.rows("calibrate")), calibration_to_settle(RATES[0])
    if have < needed and any(each.tpr and each.tpr.low < each.tpr.value / 2 > 0.05 for each in at):
        given = len(case.truth.rows("evaluate", "calibrate", member=False))
        given += len(case.truth.rows("fit", "select", member=False)) if case.is_attached else 0
        yield Caveat.of(
            "few-calibration-records",
            f"A TPR's interval reaches far down because only {have:,} non-members set the "
            f"threshold, so the true one could lie above them all. About "
            f"{math.ceil(given * needed / have):,} non-members, in place of {given:,}, settle it.",
        )


def _about_the_choice(adversaries: Sequence[AdversaryResult]) -> Iterator[Caveat]:
    """Where the select records, being few, named the wrong attack."""
    for adversary in adversaries:
        if (chosen := adversary.strongest) is None:
            continue
        if chosen.strength is None and len(adversary.tried) > 1:
            text = f"There are no select records to choose the {adversary.name} view's attack on."
            yield Caveat.of("choice-of-attack", text)
        same_hands = None, chosen.participant
        for other in (each for each in adversary.tried if each.participant in same_hands):
            tprs = ((a.tpr, b.tpr) for a, b in zip(other.rates, chosen.rates, strict=True))
            if any(a and b and a.low > b.high for a, b in ((other.auc, chosen.auc), *tprs)):
                yield Caveat.of(
                    "choice-of-attack",
                    f"With the {adversary.name} view, {other.method} beat {chosen.method} on one "
                    "of the figures, though not on the select records. Read both.",
                )


def _about_owners(case: RunCase, adversaries: Sequence[AdversaryResult]) -> Iterator[Caveat]:
    """What can point to a record's client, and is not in the verdict."""
    truth = case.truth
    if any(0 < len(marker.participants) < len(truth.clients) for marker in case.run.markers):
        yield Caveat.of(
            "partial-participation",
            "Not all clients train in every round. Even under secure aggregation, who took part "
            "can point to a record's client. That was not tested.",
        )
    holders = len(np.unique(truth.owner[truth.member]))
    for source in (each.source for each in adversaries if each.source != "not tested"):
        if holders < len(truth.clients):
            yield Caveat.of(
                "some-clients",
                f"The members are those of {holders} of the {len(truth.clients)} clients. So the "
                "source accuracy is theirs alone, and its control by the label is too high.",
            )
        elif source.chance < source.accuracy.low <= source.label_only_accuracy.high:
            yield Caveat.of(
                "source-by-class",
                f"The server names a member's client {source.accuracy.value:.0%} of the time. "
                "Knowing which client holds which classes would do as well, so it may learn only "
                "that, which can be private too.",
            )
