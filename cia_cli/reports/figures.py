"""Figures as text."""

import math

from cia_cli.schema.documents.base import Figure
from cia_cli.schema.metrics import METRICS


def percent(figure: Figure | None) -> str:
    if figure is None:
        return "undefined"
    # A small rate must not round to a reassuring 0.0%.
    smallest = 100 * abs(figure.value or figure.high)
    digits = 1 if smallest >= 1 or not smallest else max(2, -math.floor(math.log10(smallest)))
    value, low, high = (f"{100 * x:.{digits}f}" for x in (figure.value, figure.low, figure.high))
    return f"{value}% [{low}, {high}]"


def decimal(figure: Figure | None) -> str:
    if figure is None:
        return "undefined"
    return f"{figure.value:.3f} [{figure.low:.3f}, {figure.high:.3f}]"


def metric(name: str, figure: Figure | None, with_interval: bool = True) -> str:
    """A share in percent, but for the AUC. Any other metric to three digits."""
    if figure is None:
        return "undefined"
    known = METRICS.get(name)
    if known and known.is_share:
        whole = percent(figure) if known.needs == "classes" else decimal(figure)
    else:
        value, low, high = map(_three_digits, (figure.value, figure.low, figure.high))
        whole = f"{value} [{low}, {high}]"
    return whole if with_interval else whole.partition(" ")[0]


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e9 else f"{number:#.3g}"
