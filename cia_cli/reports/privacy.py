"""Sentences about defences, and about what an epsilon promises."""

import math

from cia_cli.schema.documents.defences import DefenceUse, EpsilonBound


def defence(use: DefenceUse) -> str:
    options = ", ".join(f"{key} {value}" for key, value in use.options.items() if value is not None)
    words = f"{use.name} ({options}). {use.summary}" if options else f"{use.name}. {use.summary}"
    if bound := use.guarantee:
        return (
            f"{words} The accountant's epsilon is {bound.epsilon:.3g} at delta {bound.delta:g}, "
            "if its noise is secret and the records' preprocessing is public."
            f"{cap_of(bound.tpr_cap, bound.cap_rows)}"
        )
    return words if use.options.get("epsilon") else f"{words} It comes with no epsilon."


def epsilon(bound: EpsilonBound) -> str:
    cap = "" if bound.refuted else cap_of(bound.tpr_cap, bound.cap_rows)
    if not bound.canaries:
        return f"The {bound.claim} epsilon is {bound.claimed:.3g} at delta {bound.delta:g}.{cap}"
    words = "The canaries prove no epsilon above 0"
    if bound.lower:
        words = f"Canaries show that epsilon is at least {bound.lower:.2f}"
    words += f" (delta {bound.delta:g}, {bound.confidence:.0%} confidence)."
    if bound.claimed is None:
        return f"{words} None was claimed."
    claim = f"The {bound.claim} epsilon of {bound.claimed:.3g}"
    return f"{words} {claim} is {'refuted' if bound.refuted else 'not refuted, nor proved'}.{cap}"


def cap_of(tpr: float | None, rows: int) -> str:
    """A further sentence, with the space before it. A cap is rounded up, so that it stays one."""
    if tpr is None:
        return ""
    whom = (
        "" if rows == 1 else f" for a person with {rows:,} rows or copies, the most that anyone has"
    )
    if (tenths := math.ceil(1000 * tpr)) >= 1000:
        return f" That sets no limit to an attack's TPR at 1% FPR{whom}."
    return f" If it holds, no attack can pass a TPR of {tenths / 10:.1f}% at 1% FPR{whom}."
