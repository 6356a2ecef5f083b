"""Sentences about defences, and about what an epsilon promises."""

from cia_cli.schema.documents.defences import DefenceUse, EpsilonBound


def defence(use: DefenceUse) -> str:
    options = ", ".join(f"{key} {value}" for key, value in use.options.items() if value is not None)
    words = f"{use.name} ({options}). {use.summary}" if options else f"{use.name}. {use.summary}"
    if bound := use.guarantee:
        return (
            f"{words} The accountant's epsilon is {bound.epsilon:.3g} at delta {bound.delta:g}, "
            "if its noise is secret and the records' preprocessing is public."
        )
    return words if use.options.get("epsilon") else f"{words} It comes with no epsilon."


def epsilon(bound: EpsilonBound) -> str:
    words = "The canaries prove no epsilon above 0"
    if bound.lower:
        words = f"Canaries show that epsilon is at least {bound.lower:.2f}"
    words += f" (delta {bound.delta:g}, {bound.confidence:.0%} confidence)."
    if bound.claimed is None:
        return f"{words} None was claimed."
    claim = f"The {bound.claim} epsilon of {bound.claimed:.3g}"
    return f"{words} {claim} is {'refuted' if bound.refuted else 'not refuted, nor proved'}."
