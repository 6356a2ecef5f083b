"""The documents of `cia attack mia`, `sia` and `chain`. An undefined figure is null."""

from typing import Any, Literal

from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.specs import MAY_USE, Grant, ViewName


class MembershipFigures(Part):
    method: str
    auc: Figure
    precision: Figure | None
    tpr: Figure | None
    fpr: Figure | None
    """The rate achieved on the evaluated non-members."""
    true_positives: int
    false_positives: int


class RoundAccuracy(Part):
    round: int
    accuracy: Figure


class SourceFigures(Part):
    method: str
    round: int
    """The last round that the attack saw."""
    accuracy: Figure
    """Over all evaluated members."""
    label_only_accuracy: Figure
    chance: float
    by_round: list[RoundAccuracy]


class ChainFigures(Part):
    method: str
    accuracy: Figure | None
    """Flagged records given to their true owner, of all flagged records."""
    recall: Figure | None
    """The same, of all evaluated members."""
    accuracy_without_non_members: Figure | None
    """The same, of the flagged members."""


class MembershipPoint(Part):
    fpr_target: float | None
    """Null where the attack's own decision was used."""
    mia: MembershipFigures


class ChainPoint(MembershipPoint):
    chain: ChainFigures


class Counts(Part):
    members: int
    non_members: int
    calibration: int
    clients: int


class SideData(Part):
    """Something that the threat model grants the attacker beyond its view."""

    name: Grant
    records: int | None


class PluginUse(Part):
    kind: str
    name: str
    version: str
    view: ViewName
    options: dict[str, Any]
    side_data: list[SideData]
    shadow_models: int | None


class AttackDocument(Document):
    run: str
    view: ViewName
    """The widest view that any of the plugins had."""
    plugins: list[PluginUse]
    counts: Counts
    fpr_target: float | None
    member_share: float
    """The share of members for which precision and chain accuracy are stated."""
    evaluated_member_share: float
    """The share among the evaluated records. It differs from `member_share` under --prior."""
    warnings: list[str]

    def shows_leak(self) -> tuple[str, bool] | None:
        """The attack's name in a verdict, and its answer. None if it is weighed against others."""
        return None

    def leak_to(self, view: ViewName) -> tuple[str, bool] | None:
        """The same, for the adversary that has that `view`."""
        return self.shows_leak() if self.view in MAY_USE[view] else None


class RankedDocument(AttackDocument):
    """Of a kind that has both weak attacks and strong ones."""

    stronger: str | None = None
    """After a weak attack that was run by itself: the command for the strongest that applies."""


class MembershipDocument(RankedDocument):
    attack: Literal["mia"] = "mia"
    mia: MembershipFigures
    points: list[MembershipPoint]


class SourceDocument(RankedDocument):
    attack: Literal["sia"] = "sia"
    sia: SourceFigures


class ChainDocument(RankedDocument):
    attack: Literal["chain"] = "chain"
    mia: MembershipFigures
    sia: SourceFigures
    chain: ChainFigures
    points: list[ChainPoint]


class MembershipUnderWay(Part):
    """For the live table: the rows that a membership attack is about to fill."""

    method: str
    fpr_targets: tuple[float | None, ...]


class ChainUnderWay(Part):
    """For the live table: the first half of a chain."""

    membership: MembershipDocument
    source: str


class CustomDocument(AttackDocument):
    """Of a kind of attack that a plugin brought."""

    attack: Literal["custom"] = "custom"
    kind: str
    method: str
    figures: dict[str, Figure | None]
    leak: bool
    finding: str

    def shows_leak(self) -> tuple[str, bool]:
        return f"{self.kind} {self.method}", self.leak
