"""Registers the source attacks."""

from cia_cli.plugin import SourceAttack, hookimpl


@hookimpl
def register_attacks() -> list[SourceAttack]:
    return [
        SourceAttack(
            name="loss",
            version="1",
            summary="Names the client whose local model has the lowest loss.",
            paper="Hu et al., arXiv 2310.00222",
            code=f"{__name__}.loss:score",
            cost="high",
        )
    ]
