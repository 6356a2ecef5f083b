"""The tables of the attacks on a stored run: membership, source, chain and recovery."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from cia_cli.display.console import line, table, text, warnings, whole
from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.recovery import Recovery, account
from cia_cli.reports.summaries import summary
from cia_cli.reports.wording import rate
from cia_cli.schema.documents.attacks import (
    AttackDocument,
    ChainDocument,
    ChainUnderWay,
    CustomDocument,
    MembershipDocument,
    MembershipUnderWay,
    RankedDocument,
    SourceDocument,
)
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.recovery import ExtractionDocument, SecretsDocument

_VIEWS = {
    "model": "the final model",
    "participant": "every global model and one client's data and updates",
    "aggregate": "every global model",
    "server": "every client's updates",
}
_SIDE_DATA = {
    "own_records": "non-members of its own",
    "known_members": "known members",
    "training_recipe": "the training recipe",
}
_MEMBERSHIP_COLUMNS = ("Threshold", "Precision", "TPR", "FPR")
_CHAIN_COLUMNS = ("Threshold", "Accuracy", "Recall", "Flagged members only")
_UNSURE = "Where no non-member was flagged, --prior moves only the interval. Read its low end."
_PENDING = ("...",) * 3
_BAR_WIDTH = 40
_ROUNDS_ON_SCREEN = 12
_MOST_LISTED = 30


def live_tables(so_far: MembershipUnderWay | ChainUnderWay | SourceDocument) -> RenderableType:
    if isinstance(so_far, ChainUnderWay):
        points = so_far.membership.points
        return Group(
            *_membership(so_far.membership),
            text(f"\nChain: {so_far.source} is naming the clients", "bold"),
            table(_CHAIN_COLUMNS, ([_threshold(p.fpr_target), *_PENDING] for p in points)),
            text(""),
        )
    if isinstance(so_far, SourceDocument):
        return Group(*_source(so_far), *_curve(so_far, first=-_ROUNDS_ON_SCREEN))
    rows = ([_threshold(target), *_PENDING] for target in so_far.fpr_targets)
    heading = text(f"Membership: {so_far.method}", "bold")
    return Group(heading, table(_MEMBERSHIP_COLUMNS, rows), text(""))


def membership_tables(document: MembershipDocument) -> RenderableType:
    return Group(*_membership(document), _footer(document))


def source_tables(document: SourceDocument) -> RenderableType:
    return Group(*_source(document), *_curve(document), _footer(document))


def custom_tables(document: CustomDocument) -> RenderableType:
    row = summary(document)
    facts = table(list(row), [list(row.values())]), *_adversary(document, document.kind)
    return Group(*facts, text(document.finding, "bold"), *warnings(document.warnings))


def chain_tables(document: ChainDocument) -> RenderableType:
    rows = (
        _row(p.fpr_target, p.chain.accuracy, p.chain.recall, p.chain.accuracy_without_non_members)
        for p in document.points
    )
    stages = *_membership(document), text(""), *_source(document)
    heading = text("\nChain: flagged records given to their true owner", "bold")
    return Group(*stages, heading, table(_CHAIN_COLUMNS, rows), _footer(document))


def _membership(document: MembershipDocument | ChainDocument) -> Iterator[RenderableType]:
    yield text(f"Membership: {document.mia.method}, AUC {decimal(document.mia.auc)}", "bold")
    yield from _adversary(document, "membership")
    rows = (_row(p.fpr_target, p.mia.precision, p.mia.tpr, p.mia.fpr) for p in document.points)
    yield table(_MEMBERSHIP_COLUMNS, rows)


def _source(document: SourceDocument | ChainDocument) -> Iterator[RenderableType]:
    sia = document.sia
    yield text(f"Source: {sia.method}, after round {sia.round}, on members only", "bold")
    yield from _adversary(document, "source")
    row = [percent(sia.accuracy), percent(sia.label_only_accuracy), rate(sia.chance)]
    yield table(["Accuracy", "From the label alone", "Chance"], [row], left=0)


def _curve(document: SourceDocument, first: int = 0) -> Iterator[RenderableType]:
    rows = [
        [str(each.round), percent(each.accuracy), "#" * round(_BAR_WIDTH * each.accuracy.value)]
        for each in document.sia.by_round[first:]
    ]
    if rows:
        yield text("\nBy round. An attacker cannot know which round is best.", "bold")
        yield table(["Round", "Accuracy", ""], rows, left=3)


def _adversary(document: AttackDocument, kind: str) -> Iterator[RenderableType]:
    for plugin in (each for each in document.plugins if each.kind == kind):
        side_data = [
            ("" if each.records is None else f"{each.records:,} ") + _SIDE_DATA[each.name]
            for each in plugin.side_data
        ]
        has, count = ", ".join([_VIEWS[plugin.view], *side_data]), plugin.shadow_models
        shadows = f" It trains {count} shadow models." if count else ""
        yield text(f"The attacker has {has}.{shadows}", "dim")


def _row(fpr_target: float | None, *figures: Figure | None) -> list[str]:
    return [_threshold(fpr_target), *map(percent, figures)]


def _threshold(fpr_target: float | None) -> str:
    return "its own" if fpr_target is None else f"FPR {100 * fpr_target:g}%"


def _footer(document: RankedDocument) -> RenderableType:
    remarks = list(document.warnings)
    if (
        isinstance(document, MembershipDocument | ChainDocument)
        and document.member_share < document.evaluated_member_share
        and any(p.mia.fpr and p.mia.fpr.value == 0 < p.mia.fpr.high for p in document.points)
    ):
        remarks.append(_UNSURE)
    parts = [text(f"\n{_scope(document)}", "dim"), *warnings(remarks)]
    if document.stronger:
        weak = "\nThis attack is a weak one, so a low figure says little. For the strongest, run:"
        parts += [text(weak, "bold"), whole(document.stronger)]
    return Group(*parts)


def _scope(document: AttackDocument) -> str:
    counts = document.counts
    evaluated = f"{counts.members:,} members of {counts.clients:,} clients"
    if not counts.non_members:
        return f"Evaluated on {evaluated}. Brackets hold 95% intervals."
    figures = "Precision and chain accuracy" if isinstance(document, ChainDocument) else "Precision"
    origin = "as here" if document.member_share == document.evaluated_member_share else "--prior"
    return (
        f"Evaluated on {evaluated}, and {counts.non_members:,} non-members.\n"
        f"{figures}: if {rate(document.member_share)} of candidates are members ({origin}).\n"
        "Brackets hold 95% intervals. A stronger attack may find more."
    )


def recovery_tables(document: Recovery) -> RenderableType:
    said = account(document)
    finding = text(f"\n{said.finding}", "bold red" if said.leak else "bold")
    figures = *_recovery_figures(document), *_details(document)
    return Group(*figures, *warnings(document.warnings), finding)


def _recovery_figures(document: Recovery) -> Iterator[RenderableType]:
    said = account(document)
    yield text(f"\n{said.title}", "bold")
    yield table(said.headings, said.rows)
    yield text(said.note, "dim")


def _details(document: Recovery) -> Iterator[RenderableType]:
    if isinstance(document, SecretsDocument):
        planted = [each for each in document.secrets.each if each.planted]
        rows = (
            [each.text, f"{each.exposure:.1f}", "yes" if each.extracted else "no"]
            for each in sorted(planted, key=lambda each: -each.exposure)[:_MOST_LISTED]
        )
        yield text("")
        yield table(["Planted secret", "Exposure in the final model", "Extracted"], rows)
    elif isinstance(document, ExtractionDocument):
        return
    elif document.sheet:
        yield line(f"Sheet: {document.sheet}. It holds private data.")
    else:
        yield text("--save DIR writes the guesses beside the originals.", "dim")
