"""An audit in the terminal. The verdict comes last, where the eye rests."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.display import wording
from cia_cli.display.console import decimal, percent, table, text, warnings
from cia_cli.display.training import latest_round, live_rounds
from cia_cli.documents.attacks import MembershipDocument, SourceDocument
from cia_cli.documents.audit import Adversary, AnyAttack, AuditDocument
from cia_cli.documents.training import TrainingProgress

_STYLES = {"leak": "bold red", "no evidence": "bold", "not tested": "bold yellow"}


def live_audit(so_far: TrainingProgress | Sequence[AnyAttack]) -> RenderableType:
    return live_rounds(so_far) if isinstance(so_far, TrainingProgress) else Group(*_attacks(so_far))


def latest(so_far: TrainingProgress | Sequence[AnyAttack]) -> str:
    if isinstance(so_far, TrainingProgress):
        return latest_round(so_far)
    if isinstance(last := so_far[-1], SourceDocument):
        return f"Source {last.sia.method}: accuracy {percent(last.sia.accuracy)}"
    return f"Membership {last.mia.method}: AUC {decimal(last.mia.auc)}"


def audit_summary(document: AuditDocument) -> RenderableType:
    return Group(
        *_attacks(document.attacks),
        *(part for adversary in document.adversaries for part in _adversary(adversary)),
        text("\nBrackets hold 95% intervals. Epsilon is an estimate from below.", "dim"),
        *(text(f"Defence: {wording.defence(use)}") for use in document.defences),
        *(text(line, "yellow") for line in wording.skips(document.skipped)),
        *warnings(document.warnings),
        text(""),
        verdict(document),
    )


def verdict(document: AuditDocument) -> RenderableType:
    return Group(
        text(f"Verdict: {wording.verdict(document)}", _STYLES[document.verdict]),
        *(
            text(wording.judgement(each), "" if each.outcome == "within" else "bold red")
            for each in document.gate
        ),
        text(f"Report: {document.report}", "bold"),
    )


def _attacks(documents: Sequence[AnyAttack]) -> Iterator[RenderableType]:
    if membership := [each for each in documents if isinstance(each, MembershipDocument)]:
        column = f"TPR at FPR {wording.rate(membership[0].fpr_target or 0)}"
        rows = ([d.mia.method, d.view, decimal(d.mia.auc), percent(d.mia.tpr)] for d in membership)
        yield table(["Membership", "View", "AUC", column], rows, left=2)
    if sources := [each.sia for each in documents if isinstance(each, SourceDocument)]:
        rows = (
            [s.method, percent(s.accuracy), percent(s.label_only_accuracy), wording.rate(s.chance)]
            for s in sources
        )
        yield text("")
        yield table(["Source", "Accuracy", "From the label alone", "Chance"], rows)


def _adversary(adversary: Adversary) -> Iterator[RenderableType]:
    heading = f"\n{wording.TITLES[adversary.name]}: {wording.VERDICTS[adversary.verdict]}"
    yield text(heading, _STYLES[adversary.verdict])
    yield text(wording.finding(adversary))
    if (trial := adversary.strongest) is None or adversary.counts is None:
        return
    source = adversary.source if isinstance(adversary.source, str) else adversary.source.method
    yield text(
        f"Strongest: {trial.method}. Epsilon {trial.empirical_epsilon:.2f}. Source: {source}.",
        "dim",
    )
    rows = (
        [
            wording.rate(at.fpr_target),
            wording.at_rate(at, at.tpr),
            wording.chained(adversary, at, at.chain_accuracy),
            wording.chained(adversary, at, at.chain_recall),
        ]
        for at in trial.rates
    )
    yield table(["FPR", "TPR", "Chain accuracy", "Chain recall"], rows)
    if adversary.sources_tried:
        members, others = adversary.counts.members, adversary.counts.non_members
        share = wording.rate(members / (members + others))
        yield text(f"Chain accuracy: if {share} of candidates are members, as here.", "dim")
