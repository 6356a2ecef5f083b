"""The documents of `cia attack embedding` and `cia attack property`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from pydantic import Field

from cia_cli.schema.documents.attacks import AttackDocument
from cia_cli.schema.documents.base import Figure, Part

_SHORTEST_STRETCH = 10


class EmbeddingCheckpoint(Part):
    """Had training stopped after that round. Recall is still of all the evaluated members."""

    round: int
    precision: Figure | None
    recall: Figure | None
    fpr: Figure | None


class EmbeddingFigures(Part):
    method: str
    precision: Figure | None
    recall: Figure | None
    fpr: Figure | None
    auc: Figure
    by_round: Sequence[EmbeddingCheckpoint]


class EmbeddingDocument(AttackDocument):
    attack: Literal["embedding"] = "embedding"
    embedding: EmbeddingFigures
    test_accuracy: Figure


class RoundScore(Part):
    round: int
    score: float
    present: bool


class EpochFigures(Part):
    """Had training stopped after that round."""

    round: int
    epoch: float
    """The target's passes over its records so far."""
    auc: Figure | None
    test_accuracy: Figure


class TellingWord(Part):
    word: str
    weight: float


class Holder(Part):
    client: str
    records: int
    with_property: int


class Control(Part):
    """The same training, with a target that never has the property."""

    run: str
    auc: Figure
    """The run's rounds with the property, against the control's rounds."""
    mean_score: Figure
    scores: list[RoundScore]


class PropertyFigures(Part):
    method: str
    name: str
    auc: Figure | None
    """Rounds with the property against those without, or else against the control's."""
    label_only_auc: Figure | None
    """What the classes in the target's batches alone would give."""
    correlation: float
    """With the label: Pearson's for two classes, and Cramer's V for more."""
    mean_score: Figure
    """Over all rounds: the attacker's answer about the target's data as a whole."""
    fraction: float
    active: float
    shuffled: bool
    attacker: Holder
    target: Holder
    shared_records: int
    """The target's records of which the attacker holds a copy."""
    by_epoch: list[EpochFigures]
    words: list[TellingWord]
    scores: list[RoundScore]
    control: Control | None = None

    @property
    def comes_in_stretches(self) -> bool:
        """Whether the property stays for long enough to be shown over time."""
        changes = sum(a.present != b.present for a, b in pairwise(self.scores))
        return changes > 0 and len(self.scores) / changes >= _SHORTEST_STRETCH


class PropertyDocument(AttackDocument):
    """`member_share` is the share of the scored rounds that have the property."""

    attack: Literal["property"] = "property"
    property: PropertyFigures
    test_accuracy: Figure
    plots: list[str] = Field(default_factory=list)

    def shows_leak(self) -> tuple[str, bool] | None:
        if (auc := self.property.auc) is None:
            return None
        # The 95% interval is stretched to 99%, since the verdict rests on other tests too.
        return f"property {self.property.method}", auc.value - 1.31 * (auc.value - auc.low) > 0.5
