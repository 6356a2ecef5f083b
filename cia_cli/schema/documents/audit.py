"""The document of `cia audit` and `cia report`. It never holds the seed."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from cia_cli.schema.documents.attacks import (
    ChainDocument,
    Counts,
    CustomDocument,
    MembershipDocument,
    SourceDocument,
    SourceFigures,
)
from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.documents.defences import DefenceUse
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument
from cia_cli.schema.specs import ViewName

RATES = (0.01, 0.001)
Verdict = Literal["leak", "no evidence", "not tested"]
AnyAttack = Annotated[
    MembershipDocument
    | SourceDocument
    | ChainDocument
    | EmbeddingDocument
    | PropertyDocument
    | CustomDocument,
    Field(discriminator="attack"),
]


class AtRate(Part):
    """The chain's figures are null where source inference was not tested or nothing was flagged."""

    fpr_target: float
    calibration_needed: int
    """With fewer calibration non-members than this, every figure is null."""
    tpr: Figure | None = None
    fpr: Figure | None = None
    chain_accuracy: Figure | None = None
    chain_recall: Figure | None = None

    @property
    def beats_chance(self) -> bool:
        return self.tpr is not None and self.tpr.low > self.fpr_target


class Trial(Part):
    """One membership attack in one adversary's hands."""

    method: str
    view: ViewName
    auc: Figure
    rates: list[AtRate]
    empirical_epsilon: float
    """An estimate from below. It is evidence of leakage, and never a guarantee."""
    strength: float | None
    """On the select records: the members' mean of minus the log of their p-values."""
    roc: list[tuple[float, float]]
    """Some points (FPR, TPR) of the curve."""


class RoundLeak(Part):
    round: int
    auc: Figure
    tpr: Figure | None


class GroupLeak(Part):
    name: str | None
    """Null for the groups that are too small to show singly, taken together."""
    members: int
    tpr: Figure | None
    fpr: Figure | None
    """Null where the group has too few non-members, or a client has none of its own."""


class Breakdown(Part):
    """Of the strongest attack, at one threshold for all groups."""

    fpr_target: float
    by_round: list[RoundLeak]
    by_client: list[GroupLeak]
    by_class: list[GroupLeak]


class AdversaryResult(Part):
    name: ViewName
    verdict: Verdict
    reason: str | None = None
    """Why it was not tested."""
    counts: Counts | None = None
    strongest: Trial | None = None
    """Chosen on the select records."""
    tried: list[Trial] = Field(default_factory=list)
    shown_by: list[str] = Field(default_factory=list)
    """The attacks that beat chance."""
    source: SourceFigures | Literal["not tested"] = "not tested"
    """The source attack that did best on the select records. The chains use it."""
    sources_tried: list[SourceFigures] = Field(default_factory=list)
    breakdown: Breakdown | None = None
    property_auc: Figure | None = None
    """The highest of the property attacks'."""


class Skipped(Part):
    name: str
    kind: str
    view: ViewName | None
    """Null for a plugin that did not load."""
    reason: str
    failed: bool


class BlindControl(Part):
    """A classifier that tells the members from the non-members without seeing the model."""

    auc: Figure
    sets_differ: bool


class RecordVerdict(Part):
    record: int
    p_value: float
    """That of the adversary with the widest view. It holds for records like the non-members."""
    verdict: Literal["member", "no evidence"]
    p_values: dict[ViewName, float]
    guess: str | None
    """Its client, if it is a member."""


class UnknownRecords(Part):
    adversary: ViewName
    fpr_target: float
    count: int
    flagged: int
    file: str | None = None
    records: list[RecordVerdict] = Field(default_factory=list)
    """Left out of the stored audit and the report."""


class Findings(Part):
    verdict: Verdict
    adversaries: list[AdversaryResult]
    attacks: list[AnyAttack]
    skipped: list[Skipped]
    warnings: list[str]
    train_accuracy: Figure
    test_accuracy: Figure
    defences: list[DefenceUse]
    delta: float
    """That of the empirical epsilons."""
    participant: str
    all_updates_stored: bool
    copied_share: float
    """Of the test records, those that are copies of members."""
    quality: str = "accuracy"
    """What the accuracies measure, which follows from the task."""
    not_applicable: list[Skipped] = Field(default_factory=list)
    """Attacks on what the run does not have: an embedding, or a property."""
    all_rounds_stored: bool = True
    has_batch_norm: bool = False
    augmented: bool = False
    """Whether the clients are known to train on changed views of their records."""
    recorded: bool = False
    unfit_to_judge: str | None = None
    """Why no gate can pass on these figures."""
    blind: BlindControl | None = None
    unknown: UnknownRecords | None = None

    @property
    def properties(self) -> list[PropertyDocument]:
        return [each for each in self.attacks if isinstance(each, PropertyDocument)]

    @property
    def embeddings(self) -> list[EmbeddingDocument]:
        return [each for each in self.attacks if isinstance(each, EmbeddingDocument)]

    @property
    def custom(self) -> list[CustomDocument]:
        return [each for each in self.attacks if isinstance(each, CustomDocument)]

    @property
    def server(self) -> AdversaryResult:
        """The server that this run has: with secure aggregation, if its updates are withheld."""
        withheld = any(defence.view != "server" for defence in self.defences)
        return next(
            a for a in self.adversaries if a.name == ("aggregate" if withheld else "server")
        )


class Judgement(Part):
    figure: str
    limit: float
    upper_end: float | None
    """The highest among all of the adversary's attacks."""
    outcome: Literal["within", "above", "not judged"]
    reason: str | None = None


class AuditDocument(Findings, Document):
    run: str
    report: str
    created: datetime
    gate: list[Judgement]
    settings: dict[str, Any]
    versions: dict[str, str]
