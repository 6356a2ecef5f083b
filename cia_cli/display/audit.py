"""An audit on one screen of the terminal. The details are in the page and the JSON."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.display.console import line, table, text, warnings, whole
from cia_cli.display.training import latest_round, live_rounds
from cia_cli.reports import privacy, sign_off, wording
from cia_cli.reports.figures import metric, percent
from cia_cli.reports.people import leak_as_people
from cia_cli.reports.recovery import account
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AdversaryResult, AnyAttack, AuditDocument
from cia_cli.schema.documents.training import TrainingProgress
from cia_cli.verdict.severity import severity

_COLUMNS = ("Adversary", "Result", "Strongest attack", "AUC", "TPR at FPR 1%")
_STYLES = {"leak": "bold red", "no evidence": "bold", "not tested": "bold yellow"}
_PREMISE_STYLES = {"failed": "red", "open": "yellow"}


def live_audit(so_far: TrainingProgress | Sequence[AnyAttack]) -> RenderableType:
    return live_rounds(so_far) if isinstance(so_far, TrainingProgress) else Group(*_attacks(so_far))


def latest(so_far: TrainingProgress | Sequence[AnyAttack]) -> str:
    if isinstance(so_far, TrainingProgress):
        return latest_round(so_far)
    name, *cells = (f"{heading} {cell}" for heading, cell in summary(so_far[-1]).items())
    return f"{name}: {', '.join(cells)}"


def audit_summary(document: AuditDocument) -> RenderableType:
    # An attack that this run could never have is left to the page. A gap that matters is a premise.
    skipped = [each for each in document.skipped if each.why not in ("run", "gap")]
    return Group(
        *_adversaries(document),
        *map(line, _other_findings(document)),
        *map(line, _quality(document)),
        *(text(f"Defence: {privacy.defence(use)}") for use in document.defences),
        *(text(f"Declared: {privacy.defence(use)}") for use in document.declared_defences),
        *(line(each, "yellow") for each in wording.skips(skipped)),
        *warnings(document.remarks),
        *_premises(document),
        text(""),
        *_verdict(document),
        *_next_step(document),
        whole(f"Report: {document.report}", "bold"),
    )


def verdict(document: AuditDocument) -> RenderableType:
    return Group(*_verdict(document), whole(f"Report: {document.report}", "bold"))


def _verdict(document: AuditDocument) -> Iterator[RenderableType]:
    style = _STYLES[document.verdict] if wording.passed(document.gate) else _STYLES["leak"]
    yield line(f"Verdict: {wording.verdict(document, document.gate)}", style)
    if people := leak_as_people(document):
        yield line(people)
    level = f"Severity: {document.severity or severity(document)}."
    yield line(" ".join([level, *sign_off.worst_off(document), *sign_off.vouching(document)]))
    if document.epsilon:
        yield text(privacy.epsilon(document.epsilon))
    for each in document.gate:
        yield line(wording.judgement(each), "green" if each.outcome == "within" else "bold red")


def _next_step(document: AuditDocument) -> Iterator[RenderableType]:
    for step in document.next_steps:
        command, _, why = step.rpartition("  # ")
        yield line(f"Next, {why}:")
        yield whole(f"  {command}", "bold")


def _adversaries(document: AuditDocument) -> Iterator[RenderableType]:
    tested = [
        each for each in document.adversaries if each.strongest or each.verdict != "not tested"
    ]
    if tested:
        yield table(_COLUMNS, map(_row, tested), left=3)
    untested: dict[str | None, list[str]] = {}
    for each in (each for each in document.adversaries if each not in tested):
        untested.setdefault(each.reason, []).append(each.name)
    for reason, names in untested.items():
        yield line(f"Not tested: {', '.join(names)} ({reason}).", "dim")


def _row(adversary: AdversaryResult) -> list[str]:
    figures = ["", "", "not tested"]
    if trial := adversary.strongest:
        tpr = percent(trial.rates[0].tpr) if trial.rates[0].tpr else "too few records"
        figures = [trial.method, f"{trial.auc.value:.3f}", tpr]
    return [adversary.name, wording.outcome(adversary), *figures]


def _other_findings(document: AuditDocument) -> Iterator[str]:
    """Of the attacks that the table and the verdict do not speak of."""
    if (source := document.server.source) != "not tested":
        found = percent(source.accuracy)
        yield f"The server names the client of {found} of the members."
    yield from (f"Embedding: {wording.embedding(each.embedding)}" for each in document.embeddings)
    for each in document.properties:
        yield f"Property {each.property.name}: {wording.property_finding(each.property)}"
    in_verdict = document.verdict == "leak"
    yield from (wording.custom(each) for each in document.custom if not (each.leak and in_verdict))
    for said in map(account, document.recoveries):
        yield from [said.finding] * (not (said.leak and in_verdict))
    if document.unknown:
        yield f"{wording.unknown(document.unknown)} Their p-values: {document.unknown.file}"
    if ranked := document.riskiest:
        yield (
            f"Of all {ranked.members:,} members, {ranked.flagged:,} have a p-value of at most "
            f"{ranked.fpr_target:.2g}. Chance alone gives about "
            f"{ranked.members * ranked.fpr_target:,.0f}. The most exposed first: {ranked.file}"
        )


def _quality(document: AuditDocument) -> Iterator[str]:
    """The main metric with its interval, and then the values of the others."""
    if defined := [(name, figure) for name, figure in document.metrics.items() if figure]:
        shown = (f"{name} {metric(name, each, not n)}" for n, (name, each) in enumerate(defined))
        yield f"Quality: {', '.join(shown)}."
    for name, worst in list(document.worst_site_metrics.items())[:1]:
        yield f"At the worst site, {worst.site}: {name} {metric(name, worst)}."


def _premises(document: AuditDocument) -> Iterator[RenderableType]:
    if document.premises and all(each.holds for each in document.premises):
        yield text("Every premise holds. Brackets hold 95% intervals.", "dim")
    for name, status, why in sign_off.premise_rows(document):
        if status in _PREMISE_STYLES:
            yield line(f"Premise {name}, {status}: {why}", _PREMISE_STYLES[status])


def _attacks(documents: Sequence[AnyAttack]) -> Iterator[RenderableType]:
    rows = list(filter(None, map(summary, documents)))
    for place, headings in enumerate(dict.fromkeys(map(tuple, rows))):
        yield from [text("")] * bool(place)
        cells = (list(row.values()) for row in rows if tuple(row) == headings)
        yield table(headings, cells, left=1 + ("View" in headings))
