"""The tables of `cia compare`, and what `cia canaries` says."""

import shlex
from pathlib import Path

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text, warnings
from cia_cli.reports.figures import decimal, percent
from cia_cli.schema.documents.comparison import CanariesDocument, ComparisonDocument


def comparison_tables(document: ComparisonDocument) -> RenderableType:
    runs = document.runs
    names = [Path(each.run).name for each in runs]
    names = names if len(set(names)) == len(names) else [each.run for each in runs]
    quality = " or ".join(dict.fromkeys(each.quality for each in runs))
    figures: dict[str, list[str]] = {
        "Severity": [each.severity for each in runs],
        f"Test {quality}": [percent(each.test_accuracy) for each in runs],
        "Widest view": [each.adversary for each in runs],
        "Attack": [each.attack or "not tested" for each in runs],
        "AUC": [decimal(each.auc) for each in runs],
        "TPR at FPR 1%": [percent(each.tpr) for each in runs],
        "Worst site": [
            f"{site.title}: {site.tpr.value:.0%}" if (site := each.worst_site) else ""
            for each in runs
        ],
    }
    values = {key: [each.differences[key] for each in runs] for key in runs[0].differences}
    differences = [[k, *("" if v is None else str(v) for v in row)] for k, row in values.items()]
    return Group(
        table(["", *names], ([heading, *row] for heading, row in figures.items())),
        text(""),
        table(["What differs", *names], differences)
        if differences
        else text("Their settings differ in nothing but perhaps the seed."),
        *warnings(document.warnings),
        text(f"Plot: {document.plot}", "bold"),
    )


def canaries_summary(document: CanariesDocument) -> RenderableType:
    return text(
        f"Add the {document.planted_count:,} records of {document.planted} to the training data. "
        f"The {document.withheld_count:,} beside them must never train.\n"
        f"Then: cia audit RUN --canaries {shlex.quote(document.folder)}"
        + (f" --secret {shlex.quote(document.secret)}" if document.secret else "")
    )
