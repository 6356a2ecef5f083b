"""Finds out what else can be done with a run, so that each command that is printed will run."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from cia_cli.base.errors import InputError, NotApplicableError
from cia_cli.base.references import is_reference, trust
from cia_cli.base.settings import dotted, overridden
from cia_cli.data.variants import Variants, label_names
from cia_cli.kinds.audit.effort import is_too_dear
from cia_cli.kinds.base import kinds
from cia_cli.kinds.recovery.chosen_update import ChosenUpdate
from cia_cli.kinds.recovery.extraction import writes_text
from cia_cli.schema.documents.signing import FollowUp, Reopening
from cia_cli.schema.profile import CODE_KEYS, is_training_key, setting
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import ReconstructionAttack, Spec, ViewName
from cia_cli.sources.case import reads_change
from cia_cli.sources.estimator_case import EstimatorCase
from cia_cli.sources.remembered import has_own_rows
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.commands import as_set
from cia_cli.verdict.limits import Limit
from cia_cli.workflows.protect.aims import require_measurable
from cia_cli.workflows.protect.original import require_trainable
from cia_cli.workflows.protect.records import require_enough

# Fewer further records than this share would hardly narrow an interval.
_WORTH_HOLDING_OUT = 0.25
# With fewer records of their own the attacks weaken, and a gate would pass for that reason.
_LEFT_TO_THE_ATTACKER = 1000


def follow_up(
    case: RunCase,
    given: Mapping[str, Any],
    vouched: Iterable[str],
    ranked: bool,
    limits: Sequence[Limit],
) -> FollowUp:
    source: Any = "simulated" if case.run.manifest.simulation else "recorded"
    if "weights" not in case.offers:
        source = "estimator" if isinstance(case, EstimatorCase) else "predictions"
    flags, obstacle = _reconstruction(case)
    return FollowUp(
        source=source,
        reopening=reopening(case, given),
        vouched=sorted(vouched),
        ranked=ranked,
        larger_split=_larger_split(case),
        no_protection=_no_protection(case, limits),
        sensitive=_sensitive(case),
        writes_text=writes_text(case),
        reconstruction=flags,
        no_reconstruction=obstacle,
    )


def reopening(case: RunCase, given: Mapping[str, Any]) -> Reopening:
    """`given` are the settings with which the run was opened."""
    # The callback's own rows are read by code of cia's.
    own = ("data.preprocess",) if has_own_rows(case.run, case.profile) else ()
    named = (setting(case.profile, key) for key in CODE_KEYS if key not in own)
    remembers = case.run.manifest.recording is not None and "weights" in case.offers
    settings = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in dotted(overridden({}, given)).items()
        if not (remembers and (is_training_key(key) or key.startswith("records.")))
        and key != "records.unknown"
        and value is not None
    }
    return Reopening(
        trust=any(isinstance(each, str) and is_reference(each) for each in named),
        plugins=list(map(str, trust.plugins)),
        settings=settings,
    )


def strongest(case: RunCase, used: Spec) -> Spec:
    """The attack of its kind that finds most on this run, going by its traits.

    That is the one `used` itself, if it is already among the strongest for its view.
    """

    def strength(spec: Spec) -> tuple[object, ...]:
        specific = reads_change(spec), bool(getattr(spec, "labels", None))
        return get_args(ViewName).index(spec.view), *specific, len(spec.granted)

    strong = (spec for spec in installed().specs if spec.kind == used.kind and spec.carries_gate)
    ranked = [] if used.carries_gate else sorted(strong, key=strength, reverse=True)
    return next((spec for spec in ranked if _can_run(case, spec)), used)


def _can_run(case: RunCase, spec: Spec) -> bool:
    # An attack for one form of labels compares the model with its base.
    lacks_base = getattr(spec, "labels", None) and case.is_finished and not case.base
    if lacks_base or case.obstacle(spec.view) or is_too_dear(spec, case):
        return False
    with suppress(NotApplicableError):
        kinds()[spec.kind].require(case, spec)
        case.grants(spec)
        return True
    return False


def _no_protection(case: RunCase, limits: Sequence[Limit]) -> Literal["model", "records"] | None:
    lacking: Literal["model", "records"] = "model"
    with suppress(InputError):
        require_trainable(case)
        lacking = "records"
        require_enough(case)
        for limit in limits:
            require_measurable(limit, case)
        return None
    return lacking


def _larger_split(case: RunCase) -> dict[str, int]:
    """Some of the attacker's own records can be held out too, unless the data has a test part."""
    held_out = case.truth.rows("evaluate", "calibrate", member=False)
    own = len(case.truth.rows("fit", member=False))
    spare = min(own // 2, own - _LEFT_TO_THE_ATTACKER)
    if case.is_attached or held_out.max() >= case.dataset.train_size:
        return {}
    if spare < _WORTH_HOLDING_OUT * len(held_out):
        return {}
    return {"split.members": int(case.truth.member.sum()), "split.test": len(held_out) + spare}


def _sensitive(case: RunCase) -> str | None:
    for name in label_names(case.dataset) if "weights" in case.offers else ():
        with suppress(InputError):
            return Variants.of(case.dataset, name).column
    return None


def _reconstruction(case: RunCase) -> tuple[list[str], str | None]:
    """The flags of the attack with the widest view that keeps to the protocol, or the obstacle."""
    if case.is_finished or case.profile.federation.protocol == "central":
        return [], "It reads the updates of a federated training, and this run has none."
    obstacles = []
    every: Sequence[ReconstructionAttack] = [*installed().of_kind(ReconstructionAttack).values()]
    honest = (spec for spec in every if not spec.tamper)
    for spec in sorted(honest, key=lambda spec: spec.view != "server"):
        try:
            kinds()[spec.kind].require(case.seen_by(spec), spec)
            update = ChosenUpdate.of(case, spec, None, None)
            count, _ = update.count, update.rows
        except (InputError, NotApplicableError) as error:
            obstacles.append(error.cause)
            continue
        is_over = count > getattr(case.options(spec), "most_records", count)
        allowed = {f"{spec.kind}.{spec.name}.most_records": count} if is_over else {}
        return ["--method", spec.name, *as_set(allowed)], None
    return [], obstacles[-1] if obstacles else "No plugin has such an attack."
