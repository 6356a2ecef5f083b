"""The document of `cia audit` and `cia report`. It never holds the seed."""

from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, model_validator

from cia_cli.schema.documents.attacks import (
    ChainDocument,
    Counts,
    CustomDocument,
    MembershipDocument,
    SourceDocument,
    SourceFigures,
)
from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.documents.defences import Claim, DefenceUse, EpsilonBound, claim_of
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument
from cia_cli.schema.documents.premises import Caveat, Fact, Premise, PremiseName
from cia_cli.schema.documents.quality import SiteFigure, SiteQuality
from cia_cli.schema.documents.recovery import (
    AttributeDocument,
    ExtractionDocument,
    ExtractionFigures,
    ReconstructionDocument,
    SecretsDocument,
)
from cia_cli.schema.documents.signing import FollowUp, Subject
from cia_cli.schema.specs import ViewName

RATES = (0.01, 0.001)
SMALLEST_GROUP = 10
"""A figure on fewer records would come close to telling of single ones."""
WORST_SITE, NARROWER_VIEW = "worst site", "narrower view"
# Keys that only an earlier release wrote stay in its stored audits.
_KEEPS_OLDER_KEYS = ConfigDict(extra="allow")
Verdict = Literal["leak", "no evidence", "not tested"]
Severity = Literal["critical", "high", "moderate", "low", "unknown", "none found"]
Side = Literal["above", "below"]
AnyAttack = Annotated[
    MembershipDocument
    | SourceDocument
    | ChainDocument
    | EmbeddingDocument
    | PropertyDocument
    | AttributeDocument
    | SecretsDocument
    | ExtractionDocument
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
    p_value: float | None = None
    """The chance of doing this well without any leak, before allowing for the other attacks."""
    participant: str | None = None
    """The client that made the attack, if it has a participant's view."""

    @property
    def title(self) -> str:
        return self.method if self.participant is None else f"{self.method} (as {self.participant})"

    @property
    def found(self) -> float:
        """The TPR at the first rate, or the AUC where that rate cannot be set."""
        return (self.rates[0].tpr or self.auc).value


class RoundLeak(Part):
    round: int
    auc: Figure
    tpr: Figure | None


class Exposure(Part):
    """A site's or a label's TPR, under the attack that does best on it.

    The low end of the interval allows for all the groups and attacks that were compared.
    """

    name: str | None
    """Null for the groups that are too small to show singly, taken together."""
    members: int
    groups: int | None = None
    """How many people or groups those are from. The interval is then by group."""
    tpr: Figure
    fpr: Figure | None = None
    """Null where it has too few non-members of its own."""
    method: str | None = None
    own_threshold: bool = False
    """Whether a site's non-members score unlike the others', and so set its threshold alone."""
    p_value: float | None = None
    """For a site: the chance of its members standing out so far from non-members like them.

    Null where there are no such non-members, or the members do not stand out.
    """

    @property
    def title(self) -> str:
        return "the pool of small ones" if self.name is None else self.name


class Breakdown(Part):
    fpr_target: float
    by_round: list[RoundLeak]
    """Of the strongest attack."""
    by_client: list[Exposure]
    by_class: list[Exposure]


class PositiveControl(Part):
    """The adversary's attack on a rehearsal, where there is a leak to find."""

    outcome: Literal["found", "missed", "not run"]
    tpr: Figure | None = None
    fpr_target: float | None = None
    auc: Figure | None = None
    method: str | None = None
    reason: str | None = None
    """Why it was not run."""
    at_real_size: float | None = None
    """The TPR at 1% FPR to expect of this model and recipe with no defence, at the clients' real
    size. It is estimated only where the audit found little.
    """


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
    verdict: Verdict = "not tested"
    reason: str | None = None
    """Why it was not tested, could not see, or had its verdict withheld."""
    withheld: bool = False
    """Whether attacks told the two sets apart, and something other than membership may be why."""
    counts: Counts | None = None
    strongest: Trial | None = None
    """Chosen on the select records, unless a narrower view's choice finds more."""
    tried: list[Trial] = Field(default_factory=list)
    participants: list[str] = Field(default_factory=list)
    """For the participant: the clients that were tried in that part."""
    shown_by: list[str] = Field(default_factory=list)
    """The attacks that beat chance. `worst site`: only one site's members stand out. `narrower
    view`: only an adversary whose view this one holds has found the leak."""
    source: SourceFigures | Literal["not tested"] = "not tested"
    """The source attack that did best on the select records. The chains use it."""
    sources_tried: list[SourceFigures] = Field(default_factory=list)
    breakdown: Breakdown | None = None
    property_auc: Figure | None = None
    """The highest of the property attacks'."""
    control: PositiveControl = PositiveControl(outcome="not run")
    coverage: float | None = None
    """The share of the trained parameters that its attacks on its own view are seen to read."""
    sites: list[Exposure] = Field(default_factory=list)
    small_sites: int = 0
    """How many have too few scored members for a figure of their own."""
    worst_site: Exposure | None = None
    worst_class: Exposure | None = None
    person: PersonLeak | None = None


class Skipped(Part):
    model_config = _KEEPS_OLDER_KEYS

    name: str
    kind: str
    view: ViewName | None
    """Null for a plugin that did not load."""
    reason: str
    failed: bool
    why: Literal["choice", "cost", "run", "gap", "failed"]
    """`choice`: a flag left it out. `cost`: it is too slow to run by default. `run`: the run lacks
    what it needs. `gap`: it was tried, and could not work here."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """cia 0.1.0 stored the cause in words alone."""
        if not isinstance(stored, dict) or "why" in stored:
            return stored
        chosen = str(stored.get("reason")).startswith(("left out by", "not among"))
        flagged = (why for why in ("failed", "gap") if stored.get(why))
        return stored | {"why": next(flagged, "choice" if chosen else "run")}


class Problem(Part):
    """A premise that has failed. No gate passes on those views."""

    cause: str
    advice: str
    views: tuple[ViewName, ...] = get_args(ViewName)


class BlindControl(Part):
    """A classifier that tells the members from the non-members without seeing the model."""

    auc: Figure
    sets_differ: bool
    p_value: float | None = None
    """The chance of such an AUC on two sets from one source."""


class RecordVerdict(Part):
    record: int
    p_value: float
    """That of the adversary with the widest view. It holds for records like the non-members."""
    verdict: Literal["member", "no evidence", "not judged"]
    """It is not judged if it is unlike the non-members, since its p-value then means nothing."""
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
    unlike: int = 0
    """How many differ from the non-members even without the model, and so cannot be judged."""
    file: str | None = None
    records: list[RecordVerdict] = Field(default_factory=list)
    """Left out of the stored audit and the report."""


class Ranking(Part):
    """What `--riskiest` wrote."""

    file: str
    members: int
    flagged: int
    """How many of them have a p-value of at most `fpr_target`."""
    fpr_target: float


class Findings(Part):
    model_config = _KEEPS_OLDER_KEYS

    verdict: Verdict = "not tested"
    adversaries: list[AdversaryResult]
    premises: list[Premise] = Field(default_factory=list)
    """Each has one status for each adversary that was tested, and a row for each cause of it."""
    attacks: list[AnyAttack]
    skipped: list[Skipped]
    caveats: list[Caveat] = Field(default_factory=list)
    problems: list[Problem] = Field(default_factory=list)
    """The premises that have failed."""
    warnings: list[str] = Field(default_factory=list)
    """The problems and the caveats, in words."""
    train_accuracy: Figure
    test_accuracy: Figure
    defences: list[DefenceUse]
    delta: float
    """That of the empirical epsilons."""
    participant: str
    """Of the clients that were tried as the participant, the one that finds most."""
    quality: str = "accuracy"
    """What the accuracies measure, which follows from the task."""
    metrics: dict[str, Figure | None] = Field(default_factory=dict)
    """The task's, on the held-out records. The main one is first. Null where it is undefined."""
    site_metrics: list[SiteQuality] = Field(default_factory=list)
    """The same for each site, if the held-out records have sites."""
    worst_site_metrics: dict[str, SiteFigure] = Field(default_factory=dict)
    not_applicable: list[Skipped] = Field(default_factory=list)
    """Attacks on what the run does not have: an embedding, or a property."""
    recorded: bool = False
    from_predictions: bool = False
    """Whether the attacks had a table of the model's outputs, and not the model."""
    blind: BlindControl | None = None
    unknown: UnknownRecords | None = None
    epsilon: EpsilonBound | None = None
    extraction: ExtractionFigures | None = None
    """For a language model: how much of its training text it repeats."""
    declared_defences: list[DefenceUse] = Field(default_factory=list)
    """Those that the user says a recorded run had."""
    rows: int | None = None
    """Of the data, if cia split it. `rows_trained` of them are members."""
    rows_trained: int | None = None

    def adversary(self, name: ViewName) -> AdversaryResult:
        return next(each for each in self.adversaries if each.name == name)

    def unmet(self, adversary: ViewName, *names: PremiseName) -> list[Premise]:
        """Its open and failed premises of those `names`. None given: all but `privacy`."""
        theirs = (each for each in self.premises if adversary in each.adversaries)
        named = (p for p in theirs if (p.name in names if names else p.name != "privacy"))
        unmet = (p for p in named if not p.holds)
        return sorted(unmet, key=lambda p: (p.status != "failed", bool(p.vouch)))

    @property
    def doubt(self) -> str | None:
        """The first reason why the widest view's figures may be too low."""
        causes = [p.cause for each in (self.problems, self.unmet(self.widest.name)) for p in each]
        # cia 0.1.0 stored one reason apart.
        return next(iter(causes), (self.model_extra or {}).get("unfit_to_judge"))

    @property
    def vouched(self) -> list[Fact]:
        """The facts on which a premise rests."""
        return sorted({p.vouch for p in self.premises if p.vouch and p.status == "vouched"})

    @property
    def remarks(self) -> list[str]:
        """The warnings that the table of premises does not repeat."""
        return [each.text for each in self.caveats] if self.premises else self.warnings

    @property
    def properties(self) -> list[PropertyDocument]:
        return [each for each in self.attacks if isinstance(each, PropertyDocument)]

    @property
    def embeddings(self) -> list[EmbeddingDocument]:
        return [each for each in self.attacks if isinstance(each, EmbeddingDocument)]

    @property
    def recoveries(self) -> list[AttributeDocument | SecretsDocument | ExtractionDocument]:
        kinds = AttributeDocument, SecretsDocument, ExtractionDocument
        return [each for each in self.attacks if isinstance(each, kinds)]

    @property
    def claim(self) -> Claim | None:
        """The lowest epsilon that an accountant gave, or that the user declared."""
        return claim_of(self.defences, self.declared_defences)

    @property
    def claim_is_untested(self) -> bool:
        """Whether an epsilon is claimed, and no canary has tried it."""
        return bool(self.claim and not (self.epsilon and self.epsilon.canaries))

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
        return self.adversary("aggregate" if withheld else "server")


class Judgement(Part):
    figure: str
    limit: float
    fails: Side = "above"
    """On which side of the limit the gate fails."""
    upper_end: float | None = None
    """The highest among the adversary's attacks. For epsilon: the claim, or what refutes it."""
    lower_end: float | None = None
    """In place of that, for a gate that fails below its limit."""
    outcome: Literal["within", "above", "below", "not judged"]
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
    """The shell command to run next, with its reason as a comment. Older audits have several."""
    subject: Subject | None = None
    """Null in an audit that was stored without it, as `follow_up` is."""
    follow_up: FollowUp | None = None
    riskiest: Ranking | None = None
    """It is not kept in the stored audit."""
