"""A run's latest audit on disk, and `cia report`, which writes its page again."""

from contextlib import suppress
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import read_versioned, replaceable_file, write_atomically
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.reports.page import OPENING, render
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest, write_json
from cia_cli.schema.documents.audit import AuditDocument

AUDIT = "audit.json"
REPORT = "report.html"
_PARTIAL = "partial-"


def store_audit(folder: Path, document: AuditDocument) -> AuditDocument:
    """One that leaves attacks out goes beside a full one, and not over it."""
    prefix = ""
    if _is_partial(document):
        with suppress(OSError, InputError):
            prefix = "" if _is_partial(read_audit(folder)) else _PARTIAL
    document = document.model_copy(update={"report": str(folder / f"{prefix}{REPORT}")})
    counts = document.unknown and document.unknown.model_copy(update={"records": []})
    stored = document.model_copy(update={"unknown": counts})
    write_json(folder / f"{prefix}{AUDIT}", stored)
    write_atomically(Path(stored.report), render(stored).encode())
    return document


def _is_partial(document: AuditDocument) -> bool:
    return any(each.by_choice for each in document.skipped)


def read_audit(folder: Path) -> AuditDocument:
    newest, remedy = AuditDocument.model_fields["version"].default, "Run `cia audit` on it again."
    return read_versioned(folder / AUDIT, "version", newest, remedy, AuditDocument)


def latest_audit(folder: Path, trust: bool, progress: Listener) -> AuditDocument:
    if not (folder / AUDIT).exists():
        from cia_cli.workflows.audit import audit

        progress(Note(f"{folder} has not been audited yet, so that comes first."))
        audit(folder, trust=trust, progress=progress)
    return read_audit(folder)


def report(
    run: str | Path,
    *,
    out: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> AuditDocument:
    """Writes the report of a run's latest audit. A run that has had none is audited first.

    Args:
        run: A run's folder, or its name under the runs folder.
        out: The HTML file. None is report.html in the run.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        report("runs/first", out="first.html")
    """
    folder = find_run(run, progress)
    read_manifest(folder)
    path = folder / REPORT if out is None else replaceable_file(out, "--out", "a report", OPENING)
    document = latest_audit(folder, trust, progress)
    document = document.model_copy(update={"run": str(folder), "report": str(path)})
    write_atomically(path, render(document).encode())
    return document
