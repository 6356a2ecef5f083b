"""A run's latest audit on disk, and `cia report`, which writes its page again."""

from pathlib import Path

from cia_cli.base.files import read_versioned, replaceable_file, write_atomically
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.reports.page import OPENING, render
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest, write_json
from cia_cli.schema.documents.audit import AuditDocument

AUDIT = "audit.json"
REPORT = "report.html"


def store_audit(folder: Path, document: AuditDocument) -> None:
    if document.unknown:
        counts = document.unknown.model_copy(update={"records": []})
        document = document.model_copy(update={"unknown": counts})
    write_json(folder / AUDIT, document)
    write_atomically(folder / REPORT, render(document).encode())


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
    if not (folder / AUDIT).exists():
        from cia_cli.workflows.audit import audit

        progress(Note(f"{folder} has not been audited yet, so that comes first."))
        audit(folder, trust=trust, progress=progress)
    newest, remedy = AuditDocument.model_fields["version"].default, "Run `cia audit` on it again."
    document = read_versioned(folder / AUDIT, "version", newest, remedy, AuditDocument)
    document = document.model_copy(update={"run": str(folder), "report": str(path)})
    write_atomically(path, render(document).encode())
    return document
