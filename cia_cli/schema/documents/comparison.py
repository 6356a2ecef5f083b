"""The documents of `cia compare` and `cia canaries`."""

from typing import Any

from cia_cli.schema.documents.audit import Exposure, Severity
from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.specs import ViewName


class ComparedRun(Part):
    run: str
    differences: dict[str, Any]
    """Its value of each setting that is not the same in all the runs."""
    severity: Severity
    quality: str
    test_accuracy: Figure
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
