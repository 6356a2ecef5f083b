"""A run's latest audit on disk, and `cia report`, which writes its page again."""

from contextlib import suppress
from itertools import product
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import read_versioned, replaceable_file, write_atomically
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.reports.page import OPENING, render
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest, write_json
from cia_cli.runs.outputs import output_folder, outputs_elsewhere
from cia_cli.schema.documents.audit import AuditDocument

AUDIT = "audit.json"
REPORT = "report.html"
_PARTIAL = "partial-"


def store_audit(folder: Path, document: AuditDocument) -> AuditDocument:
    """One that leaves attacks out goes beside a full one, unless it outdates that."""
    prefix = ""
    with suppress(OSError, InputError):
        prefix = _PARTIAL if _still_holds(read_audit(folder), document) else ""
    for name in (AUDIT, REPORT):
        (folder / f"{_PARTIAL}{name}").unlink(missing_ok=True)
    document = document.model_copy(update={"report": str(folder / f"{prefix}{REPORT}")})
    counts = document.unknown and document.unknown.model_copy(update={"records": []})
    stored = document.model_copy(update={"unknown": counts})
    write_json(folder / f"{prefix}{AUDIT}", stored)
    write_atomically(Path(stored.report), render(stored).encode())
    return document


def _still_holds(full: AuditDocument, later: AuditDocument) -> bool:
    """A partial audit of other records, or one that finds more, shows the full one to be stale."""
    same = full.settings == later.settings and later.verdict in (full.verdict, "no evidence")
    return same and _is_partial(later) and not _is_partial(full)


def _is_partial(document: AuditDocument) -> bool:
    return any(each.why == "choice" for each in document.skipped)


def read_audit(folder: Path, prefix: str = "") -> AuditDocument:
    newest, remedy = AuditDocument.model_fields["version"].default, "Run `cia audit` on it again."
    return read_versioned(folder / f"{prefix}{AUDIT}", "version", newest, remedy, AuditDocument)


def latest_audit(folder: Path, trust: bool, progress: Listener) -> AuditDocument:
    places = folder, outputs_elsewhere(folder)
    if not any((place / AUDIT).exists() for place in places):
        from cia_cli.workflows.audit import audit

        progress(Note(f"{folder} has not been audited yet, so that comes first."))
        audit(folder, trust=trust, progress=progress)
    stored = (
        read_audit(place, prefix)
        for place, prefix in product(places, ("", _PARTIAL))
        if (place / f"{prefix}{AUDIT}").exists()
    )
    return max(stored, key=lambda each: each.created)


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
        out: The HTML file. None is the audit's own page in the run.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        report("runs/first", out="first.html")
    """
    folder = find_run(run, progress)
    read_manifest(folder)
    path = out and replaceable_file(out, "--out", "a report", OPENING)
    document = latest_audit(folder, trust, progress)
    is_beside = Path(document.report).name == f"{_PARTIAL}{REPORT}"
    path = Path(path or output_folder(folder, None, progress) / f"{_PARTIAL * is_beside}{REPORT}")
    document = document.model_copy(update={"run": str(folder), "report": str(path)})
    write_atomically(path, render(document).encode())
    return document
