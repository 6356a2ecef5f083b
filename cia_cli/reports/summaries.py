"""Documents as the rows of a table, each with its cells by their headings."""

from collections.abc import Iterator, Sequence
from typing import Any

from cia_cli.base.files import as_csv
from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.wording import rate
from cia_cli.schema.documents.attacks import (
    AttackDocument,
    ChainDocument,
    ChainPoint,
    CustomDocument,
    MembershipDocument,
    SourceDocument,
)
from cia_cli.schema.documents.audit import Findings
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.comparison import Cell
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument


def summary(document: AttackDocument) -> dict[str, str]:
    """An attack as one row, with its name first. A chain has no row of its own."""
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


def sweep_csv(cells: Sequence[Cell]) -> bytes:
    """A row for each run, attack and threshold."""
    rows: list[dict[str, Any]] = [
        {"variant": cell.variant, **cell.grid, "seed": cell.seed, **row, "run": cell.run}
        for cell in cells
        for row in (_rows(cell.findings) if cell.findings else [{"state": "diverged"}])
    ]
    columns = {key: None for row in sorted(rows, key=len, reverse=True) for key in row}
    return as_csv([columns, *(map(row.get, columns) for row in rows)])


def _rows(findings: Findings) -> Iterator[dict[str, Any]]:
    # An attack's chain comes after its membership document, and replaces it.
    attacks = (d for d in findings.attacks if isinstance(d, MembershipDocument | ChainDocument))
    documents = {document.mia.method: document for document in attacks}
    epsilons = {t.method: t.empirical_epsilon for a in findings.adversaries for t in a.tried}
    strongest = [(each.name, each.strongest) for each in findings.adversaries]
    promised = [use.guarantee.epsilon for use in findings.defences if use.guarantee]
    state = "failed attack" if any(each.failed for each in findings.skipped) else "audited"
    ends = _ends(train_accuracy=findings.train_accuracy, test_accuracy=findings.test_accuracy)
    fit = ends | ({} if findings.quality == "accuracy" else {"quality": findings.quality})
    fit |= _ends(**{f"metrics.{name}": each for name, each in findings.metrics.items()})
    for name, worst in findings.worst_site_metrics.items():
        fit |= _ends(**{f"metrics.site.{name}": worst})
    if not (documents or findings.properties):
        yield {"state": "not tested", **fit}
    for each in findings.properties:
        named = {"attack": each.property.method, "view": each.view}
        figures = _ends(property_auc=each.property.auc)
        yield {"state": state, **fit, **named, **figures, "warnings": " ".join(each.warnings)}
    for method, document in documents.items():
        sia = document.sia if isinstance(document, ChainDocument) else None
        chosen_by = " ".join(name for name, best in strongest if best and best.method == method)
        about = {"attack": method, "view": document.plugins[0].view, "strongest_for": chosen_by}
        for point in document.points:
            mia, chain = point.mia, point.chain if isinstance(point, ChainPoint) else None
            yield {
                "state": state,
                **fit,
                **about,
                "fpr_target": point.fpr_target or "own decision",
                "member_share": document.member_share,
                **_ends(auc=mia.auc, tpr=mia.tpr, fpr=mia.fpr, precision=mia.precision),
                "source_attack": sia.method if sia else "not tested",
                **_ends(source_accuracy=sia.accuracy if sia else None),
                **_ends(chain_accuracy=chain.accuracy if chain else None),
                **_ends(chain_recall=chain.recall if chain else None),
                "empirical_epsilon": epsilons[method],
                "accountant_epsilon": min(promised, default=None),
                "warnings": " ".join(document.warnings),
            }


def _ends(**figures: Figure | None) -> dict[str, float | None]:
    return {
        name + suffix: getattr(figure, end, None)
        for name, figure in figures.items()
        for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high"))
    }
