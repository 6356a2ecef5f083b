"""The plots of property inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import uniform_filter1d

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.names import spelt_out
from cia_cli.reports.plots import CHANCE, COLOURS, saved, styled
from cia_cli.schema.documents.participant import PropertyFigures

_WITH, _WITHOUT = "#b3261e", "#1a4f9c"
_WINDOW = 15
_LONGEST_NAME = 60


@styled
def score_over_time(figures: PropertyFigures, form: str) -> bytes:
    rounds, scores, present = (
        np.array([getattr(each, key) for each in figures.scores])
        for key in ("round", "score", "present")
    )
    canvas = Canvas(figsize=(8, 3.9), layout="constrained")
    axes = canvas.subplots()
    for side, colour, label in ((True, _WITH, "has it"), (False, _WITHOUT, "lacks it")):
        if (chosen := present == side).any():
            label = f"the target {label}"
            axes.scatter(rounds[chosen], scores[chosen], 7, colour, alpha=0.6, lw=0, label=label)
    # On a schedule, the stretches are long enough to shade and to average over.
    if figures.comes_in_stretches:
        height = axes.get_xaxis_transform()
        axes.fill_between(rounds, 0, 1, present, color=_WITH, alpha=0.08, lw=0, transform=height)
        smooth = uniform_filter1d(scores, _WINDOW)
        axes.plot(rounds, smooth, color="black", lw=1.1, label=f"mean of {_WINDOW} rounds")
    if figures.control:
        x, y = np.array([(each.round, each.score) for each in figures.control.scores]).T
        axes.scatter(x, y, s=9, c="grey", marker="x", lw=0.7, label="the control")
    axes.axhline(0.5, **CHANCE)
    axes.set(xlabel="Round", ylabel="The attacker's score", ylim=(-0.02, 1.02))
    axes.set_title(f"Property: {spelt_out(figures.name)[:_LONGEST_NAME]}", fontsize=11)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(loc="outside lower center", ncols=4, frameon=False, markerscale=2)
    return saved(canvas, form)


@dataclass(frozen=True, eq=False)
class LayerMaps:
    points: dict[str, Floats]
    labels: Ints
    classes: Sequence[str]
    has_property: Flags


@styled
def layer_maps(maps: LayerMaps, name: str) -> bytes:
    """PNG. The same points twice: coloured by class above, and by property below."""
    classes = [(maps.labels == n, each[:20]) for n, each in enumerate(maps.classes)]
    rows: dict[str, list[tuple[Any, str, Any]]] = {
        "By class": [(*each, COLOURS[n % len(COLOURS)]) for n, each in enumerate(classes)],
        f"By {name[:20]}": [
            (maps.has_property, "has it", _WITH),
            (~maps.has_property, "lacks it", _WITHOUT),
        ],
    }
    canvas = Canvas(figsize=(2.7 * len(maps.points) + 1.5, 5.6), layout="constrained")
    grid = canvas.subplots(2, len(maps.points), squeeze=False)
    for line, (title, groups) in zip(grid, rows.items(), strict=True):
        for axes, (layer, points) in zip(line, maps.points.items(), strict=True):
            for chosen, label, colour in groups:
                axes.scatter(*points[chosen].T, s=7, color=colour, alpha=0.7, lw=0, label=label)
            axes.set(xticks=[], yticks=[], title=f"after {layer}" if line is not grid[-1] else "")
        line[0].set_ylabel(title)
        if len(groups) <= len(COLOURS):
            line[-1].legend(
                loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2
            )
    return saved(canvas, "png")
