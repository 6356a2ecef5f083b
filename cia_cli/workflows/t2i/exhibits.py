"""Saves what a person can look at and reuse: reports, contact sheets and learnt embeddings."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import to_pil_image

from cia_cli.base.files import write_atomically
from cia_cli.core.cache import serialised
from cia_cli.diffusion.pictures import Picture, printable
from cia_cli.diffusion.target import Target
from cia_cli.threat.pictures import Evidence

REPORT = "report.html"
_CELL, _MARGIN, _LABEL = 256, 8, 24
_LONGEST_STEM = 40


@dataclass(frozen=True)
class Exhibit:
    contact_sheet: str | None = None
    embedding: str | None = None
    sheet: Image.Image | None = None
    """The contact sheet itself, for the report."""


def save_exhibits(
    target: Target,
    pictures: Sequence[Picture],
    evidence: Sequence[Sequence[Evidence]],
    folder: Path,
) -> list[Exhibit]:
    """`evidence` holds, for each picture, that of every attack that ran on it."""

    def save(name: str, content: bytes) -> str:
        write_atomically(folder / name, content)
        return printable(folder / name)

    exhibits = []
    for number, (picture, own) in enumerate(zip(pictures, evidence, strict=True), start=1):
        # Numbered, because pictures in different folders can share a name.
        stem = f"{number}-{picture.path.stem[:_LONGEST_STEM]}"
        generations = next((one.generations for one in own if one.generations is not None), None)
        token = next((one.token for one in own if one.token is not None), None)
        sheet = path = embedding = None
        if generations is not None:
            shown = target.screened(generations.to(target.runtime.device)).cpu()
            sheet = _contact_sheet(picture.pixels(shown.shape[-1]), shown)
            sheet.save(content := io.BytesIO(), "PNG")
            path = save(f"{stem}.png", content.getvalue())
        if token is not None:
            embedding = save(f"{stem}.safetensors", serialised(target.prompter.as_saved(token)))
        exhibits.append(Exhibit(path, embedding, sheet))
    return exhibits


def _contact_sheet(query: torch.Tensor, generations: torch.Tensor) -> Image.Image:
    cells = {"query": query} | {f"generated {n}": g for n, g in enumerate(generations, start=1)}
    size = (len(cells) * (_CELL + _MARGIN) + _MARGIN, _CELL + _LABEL + 2 * _MARGIN)
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for place, (label, pixels) in enumerate(cells.items()):
        left = _MARGIN + place * (_CELL + _MARGIN)
        cell = to_pil_image(pixels).resize((_CELL, _CELL), Image.Resampling.NEAREST)
        sheet.paste(cell, (left, _MARGIN + _LABEL))
        draw.text((left, _MARGIN), label, "black", font)
    return sheet
