"""The documents of `cia compare`, `cia sweep` and `cia canaries`."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from cia_cli.schema.documents.audit import Exposure, Findings, Severity
from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.documents.quality import SiteFigure
from cia_cli.schema.specs import ViewName


class ComparedRun(Part):
    run: str
    differences: dict[str, Any]
    """Its value of each setting that is not the same in all the runs."""
    severity: Severity
    quality: str
    test_accuracy: Figure
    metrics: dict[str, Figure | None] = Field(default_factory=dict)
    """Empty for an audit that was stored without them."""
    worst_site_metrics: dict[str, SiteFigure] = Field(default_factory=dict)
    adversary: ViewName
    """The widest view that was tested."""
    attack: str | None
    auc: Figure | None
    tpr: Figure | None
    """At a false-positive rate of 1%."""
    worst_site: Exposure | None


class ComparisonDocument(Document):
    runs: list[ComparedRun]
    plot: str
    warnings: list[str]


class CanariesDocument(Document):
    folder: str
    planted: str
    """The file whose records are to be added to the training data."""
    planted_count: int
    withheld_count: int
    secret: str | None = None
    """Their pattern, if they are secrets."""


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
