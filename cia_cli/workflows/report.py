"""A run's latest audit on disk, and `cia report`, which writes its page again."""

import json
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import replaceable_file, write_atomically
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
    """Writes the report of a run's latest audit. A run that has had none is audited first."""
    folder = find_run(run, progress)
    read_manifest(folder)
    path = folder / REPORT if out is None else replaceable_file(out, "--out", "a report", OPENING)
    if not (folder / AUDIT).exists():
        from cia_cli.workflows.audit import audit

        progress(Note(f"{folder} has not been audited yet, so that comes first."))
        audit(folder, trust=trust, progress=progress)
    document = _read(folder).model_copy(update={"run": str(folder), "report": str(path)})
    write_atomically(path, render(document).encode())
    return document


def _read(folder: Path) -> AuditDocument:
    try:
        content = json.loads((folder / AUDIT).read_bytes())
        if content["version"] > AuditDocument.model_fields["version"].default:
            raise InputError(f"The audit of {folder} is of a newer version.", "Upgrade cia.")
        return AuditDocument.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / AUDIT} is truncated or malformed.", "Run `cia audit` on the run again."
        ) from error
