"""The tables of the embedding attack and of property inference."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.base.names import spelt_out
from cia_cli.display.console import table, text, warnings
from cia_cli.reports import wording
from cia_cli.reports.figures import decimal, percent
from cia_cli.schema.documents.participant import (
    EmbeddingCheckpoint,
    EmbeddingDocument,
    EpochFigures,
    PropertyDocument,
    PropertyFigures,
)

_MEANS = "The attacker has every global model, and its own data and updates."
_BARS, _STRIP_WIDTH = " .:-=+*#", 68


def latest_round(points: Sequence[EmbeddingCheckpoint]) -> str:
    last = points[-1]
    return f"Round {last.round}: precision {percent(last.precision)}, recall {percent(last.recall)}"


def latest_epoch(points: Sequence[EpochFigures]) -> str:
    last = points[-1]
    return f"Round {last.round}: AUC {decimal(last.auc)}, test {percent(last.test_accuracy)}"


def embedding_tables(document: EmbeddingDocument) -> RenderableType:
    figures, counts = document.embedding, document.counts
    origin = "as here" if document.member_share == document.evaluated_member_share else "--prior"
    found = f"precision {percent(figures.precision)}, recall {percent(figures.recall)}"
    share = wording.rate(document.member_share)
    return Group(
        by_round(figures.by_round),
        text(f"\nEmbedding: {found}", "bold"),
        text(wording.embedding(figures)),
        text(
            f"\n{_MEANS}\nEvaluated on {counts.members:,} of the others' members, and "
            f"{counts.non_members:,} non-members.\n"
            f"Precision: if {share} of candidates are members ({origin}).\n"
            "Brackets hold 95% intervals.",
            "dim",
        ),
        *warnings(document.warnings),
        text(f"Run: {document.run}", "bold"),
    )


def property_tables(document: PropertyDocument) -> RenderableType:
    figures = document.property
    return Group(
        by_epoch(figures.by_epoch),
        *(_strip(figures) if figures.comes_in_stretches else ()),
        text(f"\nProperty {spelt_out(figures.name)}: AUC {decimal(figures.auc)}", "bold"),
        text(wording.property_finding(figures)),
        text(""),
        table(["Beside it", ""], wording.property_facts(figures), left=2),
        text(f"\n{_MEANS}\n{wording.holders(figures)}\nBrackets hold 95% intervals.", "dim"),
        *warnings(document.warnings),
        text(f"Run: {document.run}", "bold"),
        *(text(f"Plot: {path}", "bold") for path in document.plots),
    )


def by_round(points: Sequence[EmbeddingCheckpoint]) -> RenderableType:
    rows = ([str(p.round), *map(percent, (p.precision, p.recall, p.fpr))] for p in points)
    return table(["Round", "Precision", "Recall", "FPR"], rows, left=0)


def by_epoch(points: Sequence[EpochFigures]) -> RenderableType:
    rows = (
        [str(p.round), f"{p.epoch:.1f}", decimal(p.auc), percent(p.test_accuracy)] for p in points
    )
    return table(["Round", "Epoch", "Attack's AUC", "Model on test records"], rows, left=0)


def _strip(figures: PropertyFigures) -> Iterator[RenderableType]:
    """The score over time, where the property comes and goes in stretches."""
    scores = figures.scores
    width = -(-len(scores) // _STRIP_WIDTH)
    blocks = [scores[start : start + width] for start in range(0, len(scores), width)]
    yield text(f"\nRounds {scores[0].round} to {scores[-1].round}", "bold")
    for name, key in (("Present", "present"), ("Score", "score")):
        means = (sum(getattr(each, key) for each in block) / len(block) for block in blocks)
        levels = (min(max(int(mean * len(_BARS)), 0), len(_BARS) - 1) for mean in means)
        yield text(f"{name:8}|{''.join(_BARS[level] for level in levels)}|")
