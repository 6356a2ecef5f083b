"""A text-to-image result as files: a page with the pictures in it, contact sheets and tokens."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure as Canvas
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import to_pil_image

from cia_cli.base.files import write_atomically
from cia_cli.core.cache import serialised
from cia_cli.diffusion.pictures import Picture, printable
from cia_cli.diffusion.target import Target
from cia_cli.pictures.verdicts import Judge
from cia_cli.reports import picture_wording
from cia_cli.reports.page import filled
from cia_cli.reports.plots import CHANCE, COLOURS, saved, styled
from cia_cli.schema.documents.t2i import T2IEvaluationDocument, T2IInferenceDocument
from cia_cli.threat.pictures import Evidence

REPORT = "report.html"
_THUMBNAIL, _MOST_SHOWN = 96, 200
_CELL, _MARGIN, _LABEL = 256, 8, 24
_LONGEST_STEM = 40


class Exhibit:
    """Saves a picture's `contact_sheet` and `embedding`, where an attack's `evidence` has them."""

    def __init__(
        self, target: Target, picture: Picture, evidence: list[Evidence], folder: Path, number: int
    ) -> None:
        def save(suffix: str, content: bytes) -> str:
            # Numbered, because pictures in different folders can share a name.
            path = folder / f"{number}-{picture.path.stem[:_LONGEST_STEM]}.{suffix}"
            write_atomically(path, content)
            return printable(path)

        self.picture = picture
        self.sheet = self.contact_sheet = self.embedding = None
        if generations := [one.generations for one in evidence if one.generations is not None]:
            shown = target.screened(generations[0].to(target.runtime.device)).cpu()
            self.sheet = _contact_sheet(picture.pixels(shown.shape[-1]), shown)
            self.contact_sheet = save("png", _encoded(self.sheet, "PNG"))
        if tokens := [one.token for one in evidence if one.token is not None]:
            self.embedding = save("safetensors", serialised(target.prompter.as_saved(tokens[0])))


def inference_page(
    document: T2IInferenceDocument, exhibits: Sequence[Exhibit], judge: Judge | None
) -> str:
    """The highest scores come first. The page may be passed on, so it names no folder."""
    rows = sorted(zip(document.images, exhibits, strict=True), key=lambda row: -row[0].score)
    shown = []
    for image, exhibit in rows[:_MOST_SHOWN]:
        thumbnail = to_pil_image(exhibit.picture.pixels(_THUMBNAIL))
        shown.append((image, _encoded(thumbnail), exhibit.sheet and _encoded(exhibit.sheet)))
    values = {"shown": shown, "plot": judge and _scores(document, judge), "say": picture_wording}
    return filled("pictures.html", document=document, short=_short, **values)


@styled
def evaluation_page(
    document: T2IEvaluationDocument, curves: Mapping[str, Sequence[tuple[float, float]]]
) -> str:
    canvas = Canvas(figsize=(7.2, 4))
    axes = canvas.add_axes((0.1, 0.13, 0.57, 0.84))
    for place, (name, points) in enumerate(curves.items()):
        style = "-" if place < len(COLOURS) else "--"
        axes.plot(*zip((0, 0), *points, strict=True), style, label=name)
    axes.plot([0, 1], [0, 1], label="guessing", **CHANCE)
    axes.set(xlabel="Non-members wrongly accused (FPR)", ylabel="Members recognised (TPR)")
    canvas.legend(loc="upper left", bbox_to_anchor=(0.68, 1), frameon=False)
    plot = saved(canvas, "svg")
    return filled(
        "picture_methods.html", document=document, plot=plot, short=_short, say=picture_wording
    )


@styled
def _scores(document: T2IInferenceDocument, judge: Judge) -> bytes:
    groups = {
        "Known non-members": judge.reference,
        "Known members": judge.members,
        "Yours": np.array([i.score for i in document.images if i.in_source is not False]),
        "Yours, no verdict": np.array([i.score for i in document.images if i.in_source is False]),
    }
    groups = {name: scores for name, scores in groups.items() if len(scores)}
    canvas = Canvas(figsize=(7.2, 1 + 0.5 * len(groups)))
    height = canvas.get_figheight()
    axes = canvas.add_axes((0.24, 0.5 / height, 0.73, 1 - 0.8 / height))
    for place, scores in enumerate(groups.values()):
        spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(scores))
        axes.plot(scores, spread - place, ".", alpha=0.7)
    threshold = judge.threshold().value
    axes.axvline(threshold, **CHANCE)
    axes.text(threshold, 1.02, "threshold", ha="center", transform=axes.get_xaxis_transform())
    axes.set_yticks(-np.arange(len(groups)), list(groups))
    axes.set(xlabel=f"Score of {document.method}", ylim=(0.5 - len(groups), 0.5))
    return saved(canvas, "svg")


def _short(path: str) -> str:
    """The last two parts, which for a hub id is all of it."""
    return "/".join(path.replace("\\", "/").rstrip("/").split("/")[-2:])


def _encoded(picture: Image.Image, kind: str = "JPEG") -> bytes:
    picture.save(content := io.BytesIO(), kind, quality=85)
    return content.getvalue()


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
