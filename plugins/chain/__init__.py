"""Registers the ways of chaining a membership attack and a source attack."""

from cia_cli.plugin import ChainAttack, hookimpl


@hookimpl
def register_attacks() -> list[ChainAttack]:
    return [
        ChainAttack(
            name="sequential",
            version="1",
            summary="Gives each flagged record to the client that the source attack ranks first.",
            paper="A Study on the Feasibility of Chained Inference Attacks in Federated Learning",
            carries_gate=True,
            code=f"{__name__}.sequential:attribute",
        )
    ]
