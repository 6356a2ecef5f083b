"""The mark that a malicious server leaves on a run."""

from pathlib import Path

from cia_cli.base.files import write_atomically
from cia_cli.schema.documents.premises import Caveat

_FILE = "malicious-server.json"


def mark_tampered(run: Path, document: str) -> None:
    write_atomically(run / _FILE, document.encode())


def about_tampering(run: Path) -> list[Caveat]:
    said = (
        "A malicious server was played on this run, in a round of its own. The stored rounds are "
        f"an honest server's, and do not show what that one gets: see {_FILE} in the run."
    )
    return [Caveat.of("malicious-server", said)] if (run / _FILE).exists() else []
