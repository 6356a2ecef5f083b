"""The plots of the report, of a sweep and of property inference."""

import io
import textwrap
from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter
from scipy.ndimage import uniform_filter1d

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.names import spelt_out
from cia_cli.reports import wording
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Findings
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.comparison import Cell, is_about_the_participant
from cia_cli.schema.documents.participant import PropertyFigures

# Names are users' text, in which a dollar sign must not start a formula.
styled = matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
)
# The page's plots are laid out by hand. Matplotlib's own layout took longer than a small audit.
_PAGE_WIDE = (7.2, 3.8)
_MARKERS = "osD^vP"
COLOURS = matplotlib.color_sequences["tab10"]
CHANCE: dict[str, Any] = {"color": "grey", "linestyle": ":", "linewidth": 1}
_BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
_LONGEST_LABEL, _CAPTION_WIDTH = 50, 120
_WITH, _WITHOUT = "#b3261e", "#1a4f9c"
_WINDOW = 15
_LONGEST_NAME = 60


@styled
def roc_curves(adversary: AdversaryResult, order: Sequence[str]) -> bytes:
    """SVG. An attack's colour follows from its place in `order`."""
    assert adversary.counts is not None
    canvas = Canvas(figsize=_PAGE_WIDE)
    axes, lowest = canvas.add_axes((0.11, 0.13, 0.56, 0.84)), 1 / adversary.counts.non_members
    # Of several participants, the one that finds most comes first.
    shown = (None, *adversary.participants[:1])
    for trial in (each for each in adversary.tried if each.participant in shown):
        colour = COLOURS[order.index(trial.method) % len(COLOURS)]
        width = 2.5 if trial == adversary.strongest else 1.1
        # A logarithmic axis has no zero, so those points lie just outside it.
        points = [[max(value, lowest / 2) for value in point] for point in trial.roc]
        axes.plot(*zip(*points, strict=True), color=colour, linewidth=width, label=trial.method)
    axes.plot([lowest, 1], [lowest, 1], label="guessing", **CHANCE)
    axes.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1.1))
    axes.set(xlabel="Outsiders wrongly accused (FPR)", ylabel="Members recognised (TPR)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: wording.rate(value)))
        axis.set_minor_locator(NullLocator())
    canvas.legend(loc="upper left", bbox_to_anchor=(0.68, 1), frameon=False)
    return saved(canvas, "svg")


@styled
def leak_by_round(adversaries: Sequence[AdversaryResult]) -> bytes:
    """An SVG of what each adversary would find, had the training stopped after each round."""
    canvas = Canvas(figsize=(7.2, 4.4))
    axes = canvas.add_axes((0.11, 0.25, 0.86, 0.72))
    for adversary, marker in zip(adversaries, _MARKERS, strict=False):
        if adversary.breakdown is None:
            continue
        points = [(each.round, each.tpr) for each in adversary.breakdown.by_round if each.tpr]
        rounds, label = [number for number, _ in points], wording.TITLES[adversary.name]
        axes.plot(rounds, [tpr.value for _, tpr in points], marker=marker, label=label)
        low, high = ([getattr(tpr, end) for _, tpr in points] for end in ("low", "high"))
        axes.fill_between(rounds, low, high, alpha=0.15)
        _tpr_axis(axes, adversary.breakdown.fpr_target)
    axes.set(xlabel="Had training stopped after this round", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(loc="lower center", ncols=2, frameon=False)
    return saved(canvas, "svg")


@styled
def leakage_against_accuracy(cells: Sequence[Cell]) -> bytes:
    """PNG, with a point for each run."""
    qualities = dict.fromkeys(cell.findings.quality for cell in cells if cell.findings)
    labels = dict.fromkeys(cell.label for cell in cells)
    looks = dict(zip(labels, cycle(product(_MARKERS, COLOURS)), strict=False))
    canvas = Canvas(figsize=(11, 4.8), layout="constrained")
    left, right = canvas.subplots(1, 2, sharex=True)
    participants, handles = is_about_the_participant(cells), {}
    for label, findings in ((cell.label, cell.findings) for cell in cells if cell.findings):
        for axes, figure in zip((left, right), _leaks(findings, participants), strict=True):
            if figure:
                handles[label] = _point(axes, findings.test_accuracy, figure, *looks[label])
    if participants:
        left.axhline(0.5, **CHANCE)
        left.set_ylabel("AUC of membership from the embedding")
    else:
        _tpr_axis(left, RATES[0])
    right.axhline(0.5, **CHANCE)
    right.set_ylabel("AUC of the property" if participants else "AUC")
    for axes in (left, right):
        axes.set_xlabel(f"Test {' or '.join(qualities)}")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    caption = f"{wording.swept(cells)} Bars are 95% intervals; dotted is guessing."
    canvas.suptitle(textwrap.fill(caption, _CAPTION_WIDTH), fontsize=10)
    names = [label[:_LONGEST_LABEL] for label in handles]
    canvas.legend(handles.values(), names, loc="outside right center", frameon=False)
    return saved(canvas, "png")


def _leaks(findings: Findings, participants: bool) -> tuple[Figure | None, Figure | None]:
    if participants:
        of_texts = next((each.embedding.auc for each in findings.embeddings), None)
        return of_texts, next((each.property.auc for each in findings.properties), None)
    trial = findings.widest.strongest
    return (trial.rates[0].tpr, trial.auc) if trial else (None, None)


def _point(axes: Axes, x: Figure, y: Figure, marker: str, colour: object) -> Artist:
    across, up = ([[max(f.value - f.low, 0)], [max(f.high - f.value, 0)]] for f in (x, y))
    return axes.errorbar(x.value, y.value, up, across, marker=marker, color=colour, ms=7).lines[0]


def _tpr_axis(axes: Axes, rate: float) -> None:
    axes.axhline(rate, **CHANCE)
    axes.set_ylabel(f"Recognised at {wording.rate(rate)} false alarms")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def saved(canvas: Canvas, form: str) -> bytes:
    content = io.BytesIO()
    canvas.savefig(content, format=form, dpi=130)
    return content.getvalue()


@styled
def score_over_time(figures: PropertyFigures, form: str) -> bytes:
    timeline = ((each.round, each.score, each.present) for each in figures.scores)
    rounds, scores, present = map(np.array, zip(*timeline, strict=True))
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


@styled
def layer_maps(
    maps: dict[str, Floats], labels: Ints, classes: Sequence[str], name: str, has_property: Flags
) -> bytes:
    """PNG. Each layer's points twice: coloured by class above, and by property below."""
    by_class = [(labels == n, c[:20], COLOURS[n % len(COLOURS)]) for n, c in enumerate(classes)]
    rows: dict[str, Sequence[tuple[Flags, str, Any]]] = {
        "By class": by_class,
        f"By {name[:20]}": [(has_property, "has it", _WITH), (~has_property, "lacks it", _WITHOUT)],
    }
    canvas = Canvas(figsize=(2.7 * len(maps) + 1.5, 5.6), layout="constrained")
    grid = canvas.subplots(2, len(maps), squeeze=False)
    for line, (title, groups) in zip(grid, rows.items(), strict=True):
        for axes, (layer, points) in zip(line, maps.items(), strict=True):
            for chosen, label, colour in groups:
                axes.scatter(*points[chosen].T, s=7, color=colour, alpha=0.7, lw=0, label=label)
            axes.set(xticks=[], yticks=[], title=f"after {layer}" if line is not grid[-1] else "")
        line[0].set_ylabel(title)
        if len(groups) <= len(COLOURS):
            line[-1].legend(**_BESIDE, frameon=False, markerscale=2)
    return saved(canvas, "png")
