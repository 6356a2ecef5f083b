"""The tables of `cia attack attribute`, `secrets` and `reconstruct`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from cia_cli.display.console import line, table, text, warnings
from cia_cli.reports.recovery import Recovery, account
from cia_cli.schema.documents.recovery import SecretsDocument

_MOST_LISTED = 30


def recovery_tables(document: Recovery) -> RenderableType:
    said = account(document)
    return Group(
        *figures(document),
        *_details(document),
        *warnings(document.warnings),
        text(f"\n{said.finding}", "bold red" if said.leak else "bold"),
    )


def figures(document: Recovery) -> Iterator[RenderableType]:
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
    elif document.sheet:
        yield line(f"Sheet: {document.sheet}. It holds private data.")
    else:
        yield text("--save DIR writes the guesses beside the originals.", "dim")
