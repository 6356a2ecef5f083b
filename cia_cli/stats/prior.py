"""Restates figures for another share of members among the candidates."""

import math

from cia_cli.base.errors import InputError
from cia_cli.schema.documents.base import Figure


def require_prior(prior: float | None) -> None:
    if prior is not None and not 0 < prior < 1:
        raise InputError(
            f"--prior {prior:g} is not between 0 and 1.",
            "Give the share of members among the candidates, such as 0.01 for 1%.",
        )


def restated_precision(precision: Figure, measured_at: float, prior: float) -> Figure:
    """By Bayes' rule, the odds that a flagged record is a member scale with the prior odds."""
    ratio = prior / (1 - prior) * (1 - measured_at) / measured_at
    stated = precision.value, precision.low, precision.high
    value, low, high = (share * ratio / (share * ratio + (1 - share)) for share in stated)
    return Figure(value=value, low=low, high=high)


def product(a: Figure, b: Figure) -> Figure:
    """The product of two independent shares. Their errors add in quadrature on the log scale."""
    value = a.value * b.value
    if not value:
        return Figure(value=0, low=0, high=a.high * b.high)

    def reach(end_a: float, end_b: float) -> float:
        return math.exp(math.hypot(math.log(end_a / a.value), math.log(end_b / b.value)))

    low = value / reach(a.low, b.low) if a.low and b.low else 0
    return Figure(value=value, low=low, high=min(value * reach(a.high, b.high), 1))
