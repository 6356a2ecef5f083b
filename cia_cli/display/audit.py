"""An audit in the terminal. The verdict comes last, where the eye rests."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text, warnings
from cia_cli.display.training import latest_round, live_rounds
from cia_cli.reports import wording
from cia_cli.reports.figures import percent
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AdversaryResult, AnyAttack, AuditDocument
from cia_cli.schema.documents.training import TrainingProgress

_ROWS_ON_SCREEN = 10
_STYLES = {"leak": "bold red", "no evidence": "bold", "not tested": "bold yellow"}


def live_audit(so_far: TrainingProgress | Sequence[AnyAttack]) -> RenderableType:
    return live_rounds(so_far) if isinstance(so_far, TrainingProgress) else Group(*_attacks(so_far))


def latest(so_far: TrainingProgress | Sequence[AnyAttack]) -> str:
    if isinstance(so_far, TrainingProgress):
        return latest_round(so_far)
    name, *cells = (f"{heading} {cell}" for heading, cell in summary(so_far[-1]).items())
    return f"{name}: {', '.join(cells)}"


def audit_summary(document: AuditDocument) -> RenderableType:
    return Group(
        *_attacks(document.attacks),
        *(part for adversary in document.adversaries for part in _adversary(adversary)),
        *(text(f"\n{wording.custom(each)}") for each in document.custom),
        *_by_site(document),
        *_own_records(document),
        text("\nBrackets hold 95% intervals. Epsilon is an estimate from below.", "dim"),
        *(text(line, "dim") for line in wording.not_applying(document.not_applicable)),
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
    rows = list(filter(None, map(summary, documents)))
    for place, headings in enumerate(dict.fromkeys(map(tuple, rows))):
        yield from [text("")] * bool(place)
        cells = (list(row.values()) for row in rows if tuple(row) == headings)
        yield table(headings, cells, left=1 + ("View" in headings))


def _by_site(document: AuditDocument) -> Iterator[RenderableType]:
    """For the widest view, where the sites have non-members of their own."""
    for adversary in [each for each in document.adversaries if each.breakdown][-1:]:
        assert adversary.breakdown is not None
        sites = adversary.breakdown.by_client
        if any(site.fpr for site in sites):
            worst = sorted(sites, key=lambda site: -(site.fpr.value if site.fpr else 0))
            rows = (
                [site.name or "the small ones", percent(site.tpr), percent(site.fpr)]
                for site in worst[:_ROWS_ON_SCREEN]
            )
            yield text(f"\nBy site: {wording.TITLES[adversary.name].lower()}", "bold")
            yield table(["Site", "TPR", "FPR"], rows)


def _own_records(document: AuditDocument) -> Iterator[RenderableType]:
    if document.blind:
        yield text("\nBlind control", "bold")
        yield text(wording.blind(document.blind))
    if document.unknown:
        lowest = sorted(document.unknown.records, key=lambda each: each.p_value)[:_ROWS_ON_SCREEN]
        rows = ([str(r.record), f"{r.p_value:.4f}", r.verdict, r.guess or ""] for r in lowest)
        yield text("\nYour records", "bold")
        yield text(wording.unknown(document.unknown))
        yield table(["Record", "p-value", "Verdict", "Client"], rows, left=4)
        yield text(f"All of them: {document.unknown.file}")


def _adversary(adversary: AdversaryResult) -> Iterator[RenderableType]:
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
