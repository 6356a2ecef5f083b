"""The document of `cia audit` and `cia report`. It never holds the seed."""

from datetime import datetime
from typing import Annotated, Any, Literal, get_args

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
from cia_cli.schema.documents.recovery import (
    AttributeDocument,
    ReconstructionDocument,
    SecretsDocument,
)
from cia_cli.schema.specs import ViewName

RATES = (0.01, 0.001)
SMALLEST_GROUP = 10
"""A figure on fewer records would come close to telling of single ones."""
WORST_SITE = "worst site"
Verdict = Literal["leak", "no evidence", "not tested"]
Severity = Literal["critical", "high", "moderate", "unknown", "none found"]
AnyAttack = Annotated[
    MembershipDocument
    | SourceDocument
    | ChainDocument
    | EmbeddingDocument
    | PropertyDocument
    | AttributeDocument
    | SecretsDocument
    | ReconstructionDocument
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


class PositiveControl(Part):
    """The adversary's attack on a rehearsal, where there is a leak to find."""

    outcome: Literal["found", "missed", "not run"]
    tpr: Figure | None = None
    fpr_target: float | None = None
    auc: Figure | None = None
    method: str | None = None
    reason: str | None = None
    """Why it was not run."""


class Exposure(Part):
    """A site's or a label's TPR. The low end allows for all the groups and attacks compared."""

    name: str | None
    """Null for the groups that are too small to show singly, taken together."""
    members: int
    groups: int | None = None
    """With --group-column, how many groups those are from. The interval is then by group."""
    tpr: Figure

    @property
    def title(self) -> str:
        return "the pool of small ones" if self.name is None else self.name


class PersonLeak(Part):
    """Whether a group of records, such as a person's, took part. Each group counts once."""

    members: int
    non_members: int
    auc: Figure
    fpr_target: float
    tpr: Figure | None
    fpr: Figure | None


class AdversaryResult(Part):
    name: ViewName
    verdict: Verdict
    reason: str | None = None
    """Why it was not tested, or could not see."""
    counts: Counts | None = None
    strongest: Trial | None = None
    """Chosen on the select records."""
    tried: list[Trial] = Field(default_factory=list)
    shown_by: list[str] = Field(default_factory=list)
    """The attacks that beat chance, or `worst site` if only its members stand out."""
    source: SourceFigures | Literal["not tested"] = "not tested"
    """The source attack that did best on the select records. The chains use it."""
    sources_tried: list[SourceFigures] = Field(default_factory=list)
    breakdown: Breakdown | None = None
    property_auc: Figure | None = None
    """The highest of the property attacks'."""
    control: PositiveControl = PositiveControl(outcome="not run")
    coverage: float | None = None
    """The share of the trained parameters that its strongest attack on its own view reads."""
    sites: list[Exposure] = Field(default_factory=list)
    small_sites: int = 0
    """How many have too few scored members for a figure of their own."""
    worst_site: Exposure | None = None
    worst_class: Exposure | None = None
    person: PersonLeak | None = None


class Skipped(Part):
    name: str
    kind: str
    view: ViewName | None
    """Null for a plugin that did not load."""
    reason: str
    failed: bool
    gap: bool = False
    """Whether it was tried, and could not work on this run."""

    @property
    def by_choice(self) -> bool:
        return self.reason.startswith(("left out by", "not among"))


class Problem(Part):
    """Something that was handed over and cannot be right. No gate passes on those views."""

    cause: str
    advice: str
    views: tuple[ViewName, ...] = get_args(ViewName)

    @property
    def words(self) -> str:
        return f"{self.cause[0].upper()}{self.cause[1:]}. {self.advice}"


class EpsilonBound(Part):
    """What the canaries prove. The true epsilon is at least `lower`, and may be far higher."""

    lower: float
    claimed: float | None
    claim: Literal["accounted", "declared"] | None
    delta: float
    confidence: float
    refuted: bool
    canaries: int
    from_records: float
    from_gradients: float | None
    """From a test of a simulated DP-SGD's single steps, composed over the training."""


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
    label: str | None = Field(default=None, exclude=True)
    """Its likeliest label, if it is a member and came without one. It stays out of the JSON."""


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
    from_predictions: bool = False
    """Whether the attacks had a table of the model's outputs, and not the model."""
    unfit_to_judge: str | None = None
    """Why no gate can pass on these figures."""
    blind: BlindControl | None = None
    unknown: UnknownRecords | None = None
    problems: list[Problem] = Field(default_factory=list)
    epsilon: EpsilonBound | None = None
    declared_defences: list[DefenceUse] = Field(default_factory=list)
    """Those that the user says a recorded run had."""
    rows: int | None = None
    """Of the data, if cia split it. `rows_trained` of them are members."""
    rows_trained: int | None = None

    @property
    def properties(self) -> list[PropertyDocument]:
        return [each for each in self.attacks if isinstance(each, PropertyDocument)]

    @property
    def embeddings(self) -> list[EmbeddingDocument]:
        return [each for each in self.attacks if isinstance(each, EmbeddingDocument)]

    @property
    def recoveries(self) -> list[AttributeDocument | SecretsDocument]:
        return [d for d in self.attacks if isinstance(d, AttributeDocument | SecretsDocument)]

    @property
    def claims_epsilon(self) -> bool:
        declared = any(use.options.get("epsilon") for use in self.declared_defences)
        return declared or any(use.guarantee for use in self.defences)

    @property
    def custom(self) -> list[CustomDocument]:
        return [each for each in self.attacks if isinstance(each, CustomDocument)]

    @property
    def widest(self) -> AdversaryResult:
        """The last that has a membership attack, or else the server."""
        return next((each for each in self.adversaries[::-1] if each.strongest), self.server)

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
    """The highest among all of the adversary's attacks. For epsilon, its lower bound."""
    outcome: Literal["within", "above", "not judged"]
    reason: str | None = None


class AuditDocument(Findings, Document):
    run: str
    report: str
    created: datetime
    gate: list[Judgement]
    settings: dict[str, Any]
    versions: dict[str, str]
    severity: Severity | None = None
    """Null in an audit that was stored without one."""
    next_steps: list[str] = Field(default_factory=list)
    """Shell commands, each with its reason as a comment."""
