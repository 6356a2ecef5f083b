"""What a search says of its result, and its plot."""

import shlex
import textwrap
from collections.abc import Iterator
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from cia_cli.reports import plots, privacy, wording
from cia_cli.reports.figures import decimal, metric, percent
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.protect import (
    MOST_CONFIRMATIONS,
    Confirmation,
    Measured,
    ProtectDocument,
)
from cia_cli.schema.metrics import METRICS
from cia_cli.verdict.limits import Limit, is_on_quality

_LOWEST_SHOWN, _COMMENT_WIDTH = 0.003, 96


def leak(name: str, figure: Figure | None) -> str:
    if figure is None:
        return "none" if name == "epsilon" else "undefined"
    if name == "epsilon":
        return f"{figure.value:.3g}"
    return decimal(figure) if _is_auc(name) else percent(figure)


def on_leak(document: ProtectDocument) -> list[str]:
    return [name for name in document.limits if not is_on_quality(name)]


def outcome(document: ProtectDocument) -> str:
    limits = ", ".join(f"{name}={value:g}" for name, value in document.limits.items())
    if chosen := document.chosen:
        what = f"with {chosen.defence}" if chosen.defence else "by the run's own recipe"
        return f"A fresh training {what} is within {limits}."
    if document.nearest is None:
        return f"No trial could be measured against {limits}."
    return f"Nothing that was tried is shown to be within {limits}."


def basis(chosen: Confirmation) -> str:
    if chosen.guarantee is None:
        return "It has no guarantee. It rests on today's attacks alone, and a better one may come."
    bound = chosen.guarantee
    promise = (
        f"Its epsilon is {bound.epsilon:.3g} at delta {bound.delta:g} for each row, if the "
        f"records' preprocessing is public.{privacy.cap_of(bound.tpr_cap, bound.cap_rows)}"
    )
    if chosen.rests_on == "guarantee":
        return f"The pass rests on a guarantee. {promise}"
    return f"The pass rests on today's attacks alone, since no guarantee covers it. {promise}"


def advice(document: ProtectDocument) -> str:
    """For a search that has found nothing."""
    more = f"--trials {2 * document.trials_planned} goes on with the search"
    if isinstance(nearest := document.nearest, Confirmation):
        failed = (wording.judgement(each) for each in nearest.gate if each.outcome != "within")
        return f"{' '.join(failed)} Its report says more: {shlex.quote(nearest.report)}"
    return f"A higher limit, or more records, would leave it room. {more}."


def remarks(document: ProtectDocument) -> Iterator[str]:
    if document.tries_left <= 0:
        yield (
            f"{MOST_CONFIRMATIONS} choices have failed on these records, so this search confirms "
            "no more. Start another from a run with more records, or with another --seed."
        )
    if (undefended := document.undefended) and undefended.state == "failed":
        yield f"The run's own recipe failed in the search. {undefended.reason}"
    if document.chosen and (failed := sum(not each.passed for each in document.confirmations)):
        yield (
            f"{failed} other choice(s) did not pass on the same records, and each try adds to the "
            "chance of a lucky pass."
        )
    for caveat in document.chosen.caveats if document.chosen else ():
        if caveat.code == "nothing-learnt":
            yield f"{caveat.text} More --trials, more records or a higher limit may do better."
    if document.chosen and document.chosen.guarantee:
        yield "No epsilon covers the search's own use of the data, so keep its figures private."


def own_stack(chosen: Confirmation) -> str:
    """A Python file, with the numbers and what they promise as comments."""
    parts = []
    for each in chosen.handovers:
        promise = f"It gives an epsilon of {each.epsilon or 0:.3g} at delta {each.delta or 0:g}. "
        said = f"The defence {each.defence} in {each.stack}. {promise * bool(each.epsilon)}"
        numbers = (
            f"client {own.client!a}: "
            + ", ".join(f"{k} {v:g}" for k, v in own if k != "client" and v is not None)
            for own in each.clients
        )
        comments = [*textwrap.wrap(said + each.holds, _COMMENT_WIDTH), "", *numbers]
        parts.append("".join(f"# {line}".rstrip() + "\n" for line in comments) + f"\n{each.lines}")
    return "\n\n".join(parts)


@plots.styled
def quality_against_leakage(document: ProtectDocument) -> bytes:
    """PNG, with a panel for each limit on the leak."""
    names = on_leak(document)
    canvas = Canvas(figsize=(3.5 + 4.5 * len(names), 4.8), layout="constrained")
    panels = canvas.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        _panel(axes, name, document)
    panels[0].set_ylabel(document.metric)
    if (known := METRICS.get(document.metric)) and known.is_share:
        panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    handles, labels = panels[0].get_legend_handles_labels()
    shown = dict(zip(labels, handles, strict=True))
    canvas.legend(shown.values(), shown, loc="outside right center", frameon=False)
    canvas.suptitle("Each training that was attacked. Bars are 95% intervals.", fontsize=10)
    return plots.saved(canvas, "png")


def _panel(axes: Axes, name: str, document: ProtectDocument) -> None:
    is_logarithmic = not _is_auc(name)

    def point(measured: Measured, label: str, **look: object) -> None:
        x, y = measured.leakage.get(name), measured.metrics.get(document.metric)
        if x and y:
            # A logarithmic axis has no zero, so a figure of 0 stands at its edge.
            low, value, high = (max(e, _LOWEST_SHOWN) for e in (x.low, x.value, x.high))
            bars = [[y.value - y.low], [y.high - y.value]], [[value - low], [high - value]]
            axes.errorbar(value, y.value, *bars, linestyle="", label=label, **look)  # type: ignore[arg-type]

    defences = dict.fromkeys(each.defence for each in document.trials)
    colours = dict(zip(defences, cycle(plots.COLOURS), strict=False))
    for trial in document.trials:
        look = {"color": colours[trial.defence], "marker": "o", "elinewidth": 0.5, "alpha": 0.6}
        point(trial, f"trial with {trial.defence}", **look)
    if document.undefended:
        point(document.undefended, "undefended", color="black", marker="s", elinewidth=0.5)
    for each in document.confirmations:
        if each == document.chosen:
            point(each, "chosen, confirmed", color="#1b7a34", marker="*", markersize=16, zorder=3)
        elif not each.passed:
            point(each, "not confirmed", color="#b3261e", marker="X", markersize=9, zorder=3)
    axes.axvline(document.limits[name], color="#b3261e", linestyle="--", linewidth=1, label="limit")
    axes.set(xlabel=f"{name}, by the attack that reaches highest")
    if is_logarithmic:
        axes.set_xscale("log")
        form = (lambda value: f"{value:g}") if name == "epsilon" else wording.rate
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: form(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _is_auc(name: str) -> bool:
    return Limit.named(name, 1).field in ("auc", "property")


def quality(document: ProtectDocument, measured: Measured, with_interval: bool = True) -> str:
    return metric(document.metric, measured.metrics.get(document.metric), with_interval)
