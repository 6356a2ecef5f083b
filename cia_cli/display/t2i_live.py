"""Shows an attack at work: its measure for each picture, and the best generation so far."""

from math import isqrt
from statistics import fmean

from rich.color import Color
from rich.console import Group, RenderableType
from rich.style import Style
from rich.table import Table
from rich.text import Text

from cia_cli.display.console import table, text
from cia_cli.schema.documents.t2i import Preview

_ROWS = 6
_LONGEST_NAME = 24


def preview_screen(preview: Preview) -> RenderableType:
    rows = [[name[-_LONGEST_NAME:], f"{value:.4f}"] for name, value in preview.values[:_ROWS]]
    if len(preview.values) > _ROWS:
        rows.append([f"and {len(preview.values) - _ROWS} more", ""])
    labels = ("First picture", "Best generation")
    thumbnails = [
        Group(text(label, "dim"), _blocks(pixels))
        for label, pixels in zip(labels, preview.thumbnails, strict=False)
    ]
    screen = Table.grid(padding=(0, 2))
    screen.add_row(table(["Picture", preview.measure.capitalize()], rows), *thumbnails)
    return screen


def preview_line(preview: Preview) -> str:
    mean = fmean(value for _, value in preview.values)
    return f"{preview.stage} {preview.done} of {preview.total}: mean {preview.measure} {mean:.4f}"


def _blocks(pixels: bytes) -> Text:
    """Two pixels to a character: a half block in one colour on a background of the other."""
    colours = [Color.from_rgb(*pixels[at : at + 3]) for at in range(0, len(pixels), 3)]
    side = isqrt(len(colours))
    blocks = Text()
    for top in range(0, len(colours), 2 * side):
        for at in range(top, top + side):
            blocks.append("▀", Style(color=colours[at], bgcolor=colours[at + side]))
        blocks.append("\n")
    return blocks[:-1]
