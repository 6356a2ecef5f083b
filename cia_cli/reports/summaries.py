"""Each attack's document as one row of a table: its cells by their headings, the name first."""

from functools import singledispatch

from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.wording import rate
from cia_cli.schema.documents.attacks import (
    AttackDocument,
    CustomDocument,
    MembershipDocument,
    SourceDocument,
)
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument


@singledispatch
def summary(document: AttackDocument) -> dict[str, str]:
    """A chain has no row of its own."""
    return {}


@summary.register
def _membership(document: MembershipDocument) -> dict[str, str]:
    mia, tpr = document.mia, f"TPR at FPR {rate(document.fpr_target or 0)}"
    row = {"Membership": mia.method, "View": document.view, "AUC": decimal(mia.auc)}
    return row | {tpr: percent(mia.tpr)}


@summary.register
def _source(document: SourceDocument) -> dict[str, str]:
    sia = document.sia
    controls = {
        "From the label alone": percent(sia.label_only_accuracy),
        "Chance": rate(sia.chance),
    }
    return {"Source": sia.method, "Accuracy": percent(sia.accuracy), **controls}


@summary.register
def _embedding(document: EmbeddingDocument) -> dict[str, str]:
    found = document.embedding
    figures = {"Precision": percent(found.precision), "Recall": percent(found.recall)}
    return {"Embedding": found.method, **figures}


@summary.register
def _property(document: PropertyDocument) -> dict[str, str]:
    found = document.property
    figures = {"AUC": decimal(found.auc), "From the classes alone": decimal(found.label_only_auc)}
    return {"Property": found.name, **figures}


@summary.register
def _custom(document: CustomDocument) -> dict[str, str]:
    figures = {heading: decimal(figure) for heading, figure in document.figures.items()}
    return {document.kind.capitalize(): document.method, **figures}
