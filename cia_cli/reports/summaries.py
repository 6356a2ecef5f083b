"""Each attack's document as one row of a table: its cells by their headings, the name first."""

from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.wording import rate
from cia_cli.schema.documents.attacks import (
    AttackDocument,
    CustomDocument,
    MembershipDocument,
    SourceDocument,
)
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument


def summary(document: AttackDocument) -> dict[str, str]:
    """A chain has no row of its own."""
    match document:
        case MembershipDocument(mia=mia):
            row = {"Membership": mia.method, "View": document.view, "AUC": decimal(mia.auc)}
            return row | {f"TPR at FPR {rate(document.fpr_target or 0)}": percent(mia.tpr)}
        case SourceDocument(sia=sia):
            row = {"Source": sia.method, "Accuracy": percent(sia.accuracy)}
            by_label = percent(sia.label_only_accuracy)
            return row | {"From the label alone": by_label, "Chance": rate(sia.chance)}
        case EmbeddingDocument(embedding=texts):
            figures = {"Precision": percent(texts.precision), "Recall": percent(texts.recall)}
            return {"Embedding": texts.method, **figures}
        case PropertyDocument(property=found):
            row = {"Property": found.name, "AUC": decimal(found.auc)}
            return row | {"From the classes alone": decimal(found.label_only_auc)}
        case CustomDocument():
            figures = {heading: decimal(figure) for heading, figure in document.figures.items()}
            return {document.kind.capitalize(): document.method, **figures}
    return {}
