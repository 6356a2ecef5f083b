"""The document of `cia sweep`."""

from collections.abc import Sequence
from typing import Any

from cia_cli.schema.documents.audit import Findings
from cia_cli.schema.documents.base import Document, Part


class Cell(Part):
    variant: str | None
    grid: dict[str, Any]
    seed: int
    run: str
    findings: Findings | None
    """Null if training diverged."""

    @property
    def label(self) -> str:
        """The same for every seed."""
        values = (f"{key.rpartition('.')[2]} {value}" for key, value in self.grid.items())
        return ", ".join(filter(None, (self.variant, *values))) or "as in the profile"


def is_about_the_participant(cells: Sequence[Cell]) -> bool:
    """Whether the attacks on embeddings or properties are all that was run."""
    found = [cell.findings for cell in cells if cell.findings]
    theirs = any(each.embeddings or each.properties for each in found)
    return theirs and not any(each.server.strongest for each in found)


class SweepDocument(Document):
    csv: str
    plot: str
    cells_planned: int
    cells: list[Cell]
