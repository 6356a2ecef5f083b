"""An audit in the terminal. The verdict comes last, where the eye rests."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from cia_cli.display.attacks import recovery_figures
from cia_cli.display.console import line, table, text, warnings
from cia_cli.display.training import latest_round, live_rounds
from cia_cli.reports import privacy, sign_off, wording
from cia_cli.reports.figures import percent
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AdversaryResult, AnyAttack, AuditDocument
from cia_cli.schema.documents.training import TrainingProgress
from cia_cli.verdict.severity import severity

_ROWS_ON_SCREEN = 10
_STYLES = {"leak": "bold red", "no evidence": "bold", "not tested": "bold yellow"}
_PREMISE_STYLES = {"failed": "bold red", "open": "bold yellow", "vouched": "cyan"}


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
        text("Brackets hold 95% intervals.", "dim"),
        *(part for adversary in document.adversaries for part in _adversary(adversary)),
        *(text(f"\n{wording.custom(each)}") for each in document.custom if not each.leak),
        *(part for each in document.recoveries for part in recovery_figures(each)),
        *_by_site(document),
        *_own_records(document),
        *_riskiest(document),
        *_premises(document),
        *_section("Covered", sign_off.covered(document)),
        *_section("Not covered", sign_off.not_covered(document), "yellow"),
        *(text(each, "dim") for each in wording.not_applying(document.not_applicable)),
        *(text(f"Defence: {privacy.defence(use)}") for use in document.defences),
        *(text(f"Declared: {privacy.defence(use)}") for use in document.declared_defences),
        *warnings(document.remarks),
        *_section("Next", document.next_steps),
        text(""),
        verdict(document),
    )


def _section(title: str, lines: Iterable[str], style: str = "") -> list[RenderableType]:
    shown = [line(each, style) for each in lines]
    return [text(f"\n{title}", "bold"), *shown] if shown else []


def _premises(document: AuditDocument) -> Iterator[RenderableType]:
    grid = Table("Premise", "Status", "Why", box=None, pad_edge=False)
    for column in grid.columns[:2]:
        column.no_wrap = True
    for name, status, why in sign_off.premise_rows(document):
        grid.add_row(name, text(status, _PREMISE_STYLES.get(status, "")), line(why))
    yield from (text(""), grid) if document.premises else ()


def verdict(document: AuditDocument) -> RenderableType:
    style = _STYLES[document.verdict] if wording.passed(document.gate) else _STYLES["leak"]
    level = f"Severity: {document.severity or severity(document)}."
    return Group(
        line(f"Verdict: {wording.verdict(document, document.gate)}", style),
        line(" ".join([level, *sign_off.worst_off(document), *sign_off.vouching(document)])),
        *([text(privacy.epsilon(document.epsilon))] if document.epsilon else []),
        *(
            line(wording.judgement(each), "" if each.outcome == "within" else "bold red")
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
            worst = sorted(sites, key=lambda site: -site.tpr.value)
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


def _riskiest(document: AuditDocument) -> Iterator[RenderableType]:
    if found := document.riskiest:
        by_chance = found.members * found.fpr_target
        yield text("\nMost exposed members", "bold")
        yield text(
            f"Of all {found.members:,} members, {found.flagged:,} have a p-value of at most "
            f"{found.fpr_target:.2g}. Chance alone gives about {by_chance:,.0f}. "
            "Rows count from 0, without the header and empty lines."
        )
        yield line(f"All of them, in order: {found.file}")


def _adversary(adversary: AdversaryResult) -> Iterator[RenderableType]:
    heading = f"\n{wording.TITLES[adversary.name]}: {wording.outcome(adversary)}"
    yield text(heading, _STYLES[adversary.verdict])
    yield text(wording.finding(adversary))
    if (trial := adversary.strongest) is None or adversary.counts is None:
        return
    facts = [f"Strongest: {trial.title}."]
    facts += [] if isinstance(adversary.source, str) else [f"Source: {adversary.source.method}."]
    facts += [f"{wording.needed(adversary)}."] if trial.rates[0].tpr is None else []
    yield line(" ".join(facts), "dim")
    columns = ["FPR", "TPR", *(["Chain accuracy", "Chain recall"] * bool(adversary.sources_tried))]
    rows = [
        [wording.rate(at.fpr_target), *map(percent, (at.tpr, at.chain_accuracy, at.chain_recall))]
        for at in trial.rates
        if at.tpr
    ]
    if rows:
        yield table(columns, (row[: len(columns)] for row in rows))
    if rows and adversary.sources_tried:
        members, others = adversary.counts.members, adversary.counts.non_members
        share = wording.rate(members / (members + others))
        yield text(f"Chain accuracy: if {share} of candidates are members, as here.", "dim")
