"""From a run to its findings: the attacks, then each adversary in turn."""

from collections.abc import Iterator, Sequence

from cia_cli.attacks.framing import framing
from cia_cli.attacks.target import Target
from cia_cli.auditing.adversaries import MAY_USE
from cia_cli.auditing.assessment import (
    Assessment,
    attack_document,
    delta_for,
    rates_for,
    source_figures,
)
from cia_cli.auditing.battery import Battery, Choice, Scored
from cia_cli.auditing.breakdown import break_down
from cia_cli.documents.attacks import SourceDocument
from cia_cli.documents.audit import Adversary, AnyAttack, Findings, Verdict
from cia_cli.evaluation import caveats
from cia_cli.hookspecs import MembershipAttack, SourceAttack
from cia_cli.progress import Partial, track
from cia_cli.registry import installed

_WORST_FIRST: tuple[Verdict, ...] = ("leak", "no evidence", "not tested")


def examine(target: Target, choice: Choice, with_breakdowns: bool = True) -> Findings:
    battery = Battery(target, choice)
    membership: list[Scored[MembershipAttack]] = []
    sources: list[Scored[SourceAttack]] = []
    documents: list[AnyAttack] = []
    specs = [s for s in installed().specs if isinstance(s, MembershipAttack | SourceAttack)]
    specs.sort(key=lambda spec: isinstance(spec, SourceAttack))
    for spec in track(specs, "Attacks", len(specs), target.listener):
        if isinstance(spec, MembershipAttack) and (scored := battery.run(spec)):
            membership.append(scored)
            documents.append(attack_document(target.facing(spec.view), scored))
        elif isinstance(spec, SourceAttack) and (by_client := battery.run(spec)):
            sources.append(by_client)
            frame = framing(target, [spec], target.rows("evaluate", member=True))
            documents.append(SourceDocument(**frame, sia=source_figures(target, by_client)))
        else:
            continue
        target.listener(Partial(tuple(documents)))

    adversaries = []
    for name in MAY_USE:
        reason = target.obstacle(name)
        assessment = None if reason else Assessment.of(name, target, membership, sources)
        if assessment is None or not assessment.membership:
            reason = reason or "no membership attack that it could use was run"
            adversaries.append(Adversary(name=name, verdict="not tested", reason=reason))
            continue
        adversary = assessment.adversary()
        if with_breakdowns:
            breakdown = break_down(assessment.target, assessment.strongest, rates_for(target)[0])
            adversary = adversary.model_copy(update={"breakdown": breakdown})
        adversaries.append(adversary)
        if name == "server" and assessment.link:
            documents += assessment.documents

    final = target.run.markers[-1].metrics
    ran = [*(each.spec for each in membership), *(each.spec for each in sources)]
    return Findings(
        verdict=min((each.verdict for each in adversaries), key=_WORST_FIRST.index),
        adversaries=adversaries,
        attacks=documents,
        skipped=battery.skipped,
        warnings=[
            *target.warnings(ran),
            *_doubts(adversaries),
            *_about_owners(target, adversaries),
        ],
        train_accuracy=final.train_accuracy,
        test_accuracy=final.test_accuracy,
        defences=list(target.run.manifest.defences),
        delta=delta_for(target),
        participant=target.participant,
        all_updates_stored=all(u.file for marker in target.run.markers for u in marker.updates),
        copied_share=float(caveats.copied(target.dataset, target.truth).mean()),
    )


def _doubts(adversaries: Sequence[Adversary]) -> Iterator[str]:
    """Where the select records, being few, named the wrong attack."""
    for adversary in adversaries:
        if (chosen := adversary.strongest) is None:
            continue
        if chosen.strength is None and len(adversary.tried) > 1:
            yield f"There are no select records to choose the {adversary.name} view's attack on."
        for other in adversary.tried:
            tprs = ((a.tpr, b.tpr) for a, b in zip(other.rates, chosen.rates, strict=True))
            if any(a and b and a.low > b.high for a, b in ((other.auc, chosen.auc), *tprs)):
                yield (
                    f"With the {adversary.name} view, {other.method} beat {chosen.method} on one "
                    "of the figures, though not on the select records. Read both."
                )


def _about_owners(target: Target, adversaries: Sequence[Adversary]) -> Iterator[str]:
    """What can point to a record's client, and is not in the verdict."""
    if any(len(marker.participants) < len(target.truth.clients) for marker in target.run.markers):
        yield (
            "Not all clients train in every round. Even under secure aggregation, who took part "
            "can point to a record's client. That was not tested."
        )
    for source in (each.source for each in adversaries if each.source != "not tested"):
        if source.chance < source.accuracy.low <= source.label_only_accuracy.high:
            yield (
                f"The server names a member's client {source.accuracy.value:.0%} of the time. "
                "Knowing which client holds which classes would do as well, so it may learn only "
                "that, which can be private too."
            )
