"""`cia compare`: audits side by side, with quality against leakage."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import replaceable_file, runs_root, write_atomically
from cia_cli.base.progress import Listener, silent
from cia_cli.reports.plots import leakage_against_accuracy
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.documents.comparison import Cell, ComparedRun, ComparisonDocument
from cia_cli.verdict.severity import severity
from cia_cli.workflows.report import latest_audit

_PNG = "\x89PNG"


def compare(
    runs: Sequence[str | Path],
    *,
    out: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ComparisonDocument:
    """Compares the runs' latest audits. A run that has had none is audited first.

    Args:
        runs: Two or more folders, or names under the runs folder.
        out: The plot's PNG file. None is comparison.png under the runs folder.
        trust: Whether to import the code that a run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        [each.tpr for each in compare(["plain", "private"]).runs]
    """
    folders = list(dict.fromkeys(find_run(run, progress) for run in runs))
    if len(folders) < 2:
        raise InputError("A comparison needs two different runs.", "`cia runs` lists them.")
    for folder in folders:
        read_manifest(folder)
    if out is None:
        runs_root().mkdir(parents=True, exist_ok=True)
    plot = replaceable_file(out or runs_root() / "comparison.png", "--out", "a PNG file", _PNG)
    audits = [latest_audit(folder, trust, progress) for folder in folders]
    settings = list(map(_settings, audits))
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [k for k in keys if any(each.get(k) != settings[0].get(k) for each in settings)]
    rows = [
        _row(str(folder), audit, {key: own.get(key) for key in differing})
        for folder, audit, own in zip(folders, audits, settings, strict=True)
    ]
    short = len({folder.name for folder in folders}) == len(folders)
    cells = [
        Cell(variant=f.name if short else str(f), grid={}, seed=0, run=str(f), findings=audit)
        for f, audit in zip(folders, audits, strict=True)
    ]
    write_atomically(plot, leakage_against_accuracy(cells))
    return ComparisonDocument(runs=rows, plot=str(plot), warnings=list(_warnings(rows, audits)))


def _settings(audit: AuditDocument) -> dict[str, Any]:
    defences = (*audit.defences, *audit.declared_defences)
    options = {use.name: (f"{k} {v}" for k, v in use.options.items() if v) for use in defences}
    return audit.settings | {f"defence.{n}": ", ".join(each) or "on" for n, each in options.items()}


def _row(run: str, audit: AuditDocument, differences: dict[str, Any]) -> ComparedRun:
    trial = (adversary := audit.widest).strongest
    return ComparedRun(
        run=run,
        differences=differences,
        severity=audit.severity or severity(audit),
        quality=audit.quality,
        test_accuracy=audit.test_accuracy,
        metrics=audit.metrics,
        worst_site_metrics=audit.worst_site_metrics,
        adversary=adversary.name,
        attack=trial.method if trial else None,
        auc=trial.auc if trial else None,
        tpr=trial.rates[0].tpr if trial else None,
        worst_site=adversary.worst_site,
    )


def _warnings(rows: Sequence[ComparedRun], audits: Sequence[AuditDocument]) -> Iterator[str]:
    left_out = ({s.name for s in a.skipped if s.why in ("choice", "cost")} for a in audits)
    if len(set(map(frozenset, left_out))) > 1:
        yield "The audits left out different attacks, so a lower figure may only be a weaker audit."
    if len({(audit.quality, audit.settings.get("data.source")) for audit in audits}) > 1:
        yield "The runs differ in their data or task, so their figures are not alike."
    for row, audit in zip(rows, audits, strict=True):
        if not row.metrics and any(each.metrics for each in rows):
            yield f"The audit of {row.run} was stored without metrics. Audit it again for those."
        if audit.doubt:
            yield f"The figures of {row.run} may be too low: {audit.doubt}."
