"""Sentences that the terminal and the report share."""

from cia_cli.documents.defences import DefenceUse


def defence(use: DefenceUse) -> str:
    options = ", ".join(f"{key} {value}" for key, value in use.options.items() if value is not None)
    words = f"{use.name} ({options}). {use.summary}" if options else f"{use.name}. {use.summary}"
    if use.guarantee:
        bound = use.guarantee
        return f"{words} The accountant's epsilon is {bound.epsilon:.3g} at delta {bound.delta:g}."
    return words
