"""Figures as text."""

import math

from cia_cli.schema.documents.base import Figure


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
