"""Registers the attacks of a participant on the others' records."""

from typing import Literal

from pydantic import Field

from cia_cli.plugin import EmbeddingAttack, Options, PropertyAttack, hookimpl

_MELIS = "Melis et al., arXiv 1805.04049"


class ClassifierOptions(Options):
    features: Literal["auto", "words", "gradients"] = Field("auto", description="words for text")
    whiten: bool = Field(True, description="false gives the paper's features alone")
    trees: int = Field(100, ge=1, description="the size of the random forest")
    examples: int = Field(1, ge=1, description="pairs of batches that it makes in each round")


@hookimpl
def register_attacks() -> list[EmbeddingAttack | PropertyAttack]:
    return [
        EmbeddingAttack(
            name="embedding-words",
            version="3",
            summary="Flags a text whose words' rows all moved in one round.",
            paper=_MELIS,
            code=f"{__name__}.words:WordSets",
            grants=("own_records",),
            decision=0,
            carries_gate=True,
        ),
        PropertyAttack(
            name="property-classifier",
            version="2",
            summary="Learns from its own batches how a property shows in an update.",
            paper=_MELIS,
            code=f"{__name__}.classifier:observer",
            options=ClassifierOptions,
            carries_gate=True,
        ),
    ]
