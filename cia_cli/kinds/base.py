"""A kind of attack: its spec, its call, its judge and its documents."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast, get_args

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.core.truth import CANARIES, Role
from cia_cli.schema.documents.attacks import Counts, CustomDocument, PluginUse, SideData
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Spec, ViewName
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.caveats import warnings_of
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.runner import checked

SpecT = TypeVar("SpecT", bound=Spec)
CANDIDATES: tuple[Role, ...] = ("evaluate", "calibrate", "select", "unknown", "own", *CANARIES)
"""An audit's attacks all score these, and so share their cached signals."""


class Kind(ABC, Generic[SpecT]):
    """A kind of attack. Subclass it for a new question, and return one from `register_kinds`.

    `spec` is one attack of the kind. `case` is the run with its truth. A kind may use its `task`,
    and `records(*roles)`, `is_member(*roles)` and `attack(spec, candidates)`. The roles are
    evaluate, calibrate, select and fit, which share no record.
    """

    spec: type[SpecT]
    """The class with which plugins declare an attack of this kind."""
    audited = True
    """Whether `cia audit` runs its attacks."""

    def require(self, case: TrainingCase, spec: SpecT) -> None:
        """Raises `NotApplicableError` if the `case` lacks what that attack is about."""

    def follows_training(self, case: TrainingCase) -> bool:
        """Whether its attacks see every round of the `case`, stored or not."""
        return False

    @abstractmethod
    def call(self, case: RunCase, spec: SpecT) -> Any:
        """Runs the attack `spec` through `case.attack`, without the truth, and gives its answer."""

    @abstractmethod
    def judge(self, case: RunCase, spec: SpecT, answer: Any) -> Sequence[AnyAttack]:
        """Scores that `answer` against the truth of the `case`. See `document`."""

    def document(
        self,
        case: RunCase,
        spec: SpecT,
        *,
        figures: Mapping[str, Figure | None],
        leak: bool,
        finding: str,
    ) -> CustomDocument:
        """`figures` by their headings, whether they show a `leak`, and the `finding` in words."""
        fields = common_fields(case, [spec], case.rows("evaluate"))
        found = {"kind": spec.kind, "method": spec.name, "leak": leak, "finding": finding}
        return CustomDocument(**fields, **found, figures=figures)


BUILT_IN: dict[str, Kind[Any]] = {}


def kinds() -> dict[str, Kind[Any]]:
    return {kind.spec.kind: kind for kind in installed().kinds} | BUILT_IN


def on_stored_rounds(case: RunCase, specs: Iterable[Spec]) -> list[Spec]:
    """Those attacks that see only the rounds that the run has kept."""
    following = {name for name, kind in kinds().items() if kind.follows_training(case)}
    return [spec for spec in specs if spec.kind not in following]


def common_fields(
    case: RunCase,
    specs: Sequence[Spec],
    evaluated: Ints,
    fpr_target: float | None = None,
    prior: float | None = None,
    **counted: int,
) -> dict[str, Any]:
    """The fields of `AttackDocument`, which say what its figures are figures of.

    `counted` replaces those `Counts` that do not follow from the `evaluated` rows.
    """
    member, views = case.truth.member[evaluated], get_args(ViewName)
    return {
        "run": str(case.run.folder),
        "view": max((spec.view for spec in specs), key=views.index, default=views[0]),
        "plugins": [_use_of(case, spec) for spec in specs],
        "counts": Counts(
            members=int(member.sum()),
            non_members=int((~member).sum()),
            calibration=0 if member.all() else len(case.truth.rows("calibrate")),
            clients=len(case.truth.clients),
        ).model_copy(update=counted),
        "fpr_target": fpr_target,
        "member_share": prior or float(member.mean()),
        "evaluated_member_share": float(member.mean()),
        "warnings": warnings_of(case, on_stored_rounds(case, specs)),
    }


def _use_of(case: RunCase, spec: Spec) -> PluginUse:
    sizes = {
        "own_records": len(case.truth.rows("fit", member=False)),
        "known_members": len(case.truth.rows("fit", member=True)),
    }
    return PluginUse(
        **{name: getattr(spec, name) for name in ("kind", "name", "version", "view")},
        options=case.options(spec).model_dump(mode="json"),
        side_data=[SideData(name=grant, records=sizes.get(grant)) for grant in spec.granted],
        shadow_models=case.shadow_count if "training_recipe" in spec.granted else None,
    )


class ScoringKind(Kind[SpecT]):
    """A kind whose attacks give each record a score, or one for each client."""

    def scores(self, case: RunCase, spec: SpecT, rows: Ints, last_round: int | None) -> Floats:
        scores = case.attack(spec, case.dataset.records[rows], last_round)
        return checked(spec, scores, (len(rows),))

    def call(self, case: RunCase, spec: SpecT) -> Floats:
        return scores_by_row(case, spec, *CANDIDATES)


def scores_of(case: RunCase, spec: Spec, rows: Ints, last_round: int | None = None) -> Floats:
    """The plugin's scores for those records, had it seen the run up to `last_round`."""
    return cast(ScoringKind[Spec], BUILT_IN[spec.kind]).scores(case, spec, rows, last_round)


def scores_by_row(case: RunCase, spec: Spec, *roles: Role, last_round: int | None = None) -> Floats:
    """The scores of those roles' records, indexed by the data set's rows. The rest are NaN."""
    return spread(case, rows := case.rows(*roles), scores_of(case, spec, rows, last_round))


def spread(case: TrainingCase, rows: Ints, scores: Floats) -> Floats:
    by_row = np.full((len(case.truth.role), *scores.shape[1:]), np.nan)
    by_row[rows] = scores
    return by_row
