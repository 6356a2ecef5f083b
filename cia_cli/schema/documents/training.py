"""The document of `cia fl train`."""

from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.documents.defences import DefenceUse


class RoundResult(Part):
    """The global model after a round. `loss` is its mean loss on the members."""

    round: int
    loss: float
    train_accuracy: Figure
    test_accuracy: Figure


class TrainingCounts(Part):
    clients: int
    members: int
    test_records: int


class TrainingDocument(Document):
    run: str
    train_accuracy: Figure
    test_accuracy: Figure
    counts: TrainingCounts
    rounds: list[RoundResult]
    defences: list[DefenceUse]
    warnings: list[str]
    quality: str = "accuracy"
    """What the accuracies measure, which follows from the task."""


class TrainingProgress(Part):
    rounds: list[RoundResult]
    rounds_planned: int
    quality: str
    seconds_left: dict[int, float]
    """The estimate made after each round that this command trained."""
