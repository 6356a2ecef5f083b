"""The positive control: could an adversary's attacks have seen a leak in this model at all?"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, WorkerError
from cia_cli.kinds.audit import rehearsal
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.real_size import at_real_size, rounds_of_a_client
from cia_cli.kinds.membership import quick_attacks
from cia_cli.schema.documents.audit import RATES, PositiveControl
from cia_cli.schema.specs import Spec
from cia_cli.sources.case import reads_change
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.thresholds import Threshold
from cia_cli.training.defences import Defences

_CLIENTS, _RECORDS_EACH = 3, 32
_STEPS_TO_MEMORISE, _FAST, _FOUND_AUC = 40, 10, 0.7
LITTLE = 0.2
"""A TPR at 1% FPR. It is twice the limit that a release is usually held to."""


def control_of_model(assessment: Assessment) -> PositiveControl:
    """A model of few parameters can memorise only a few records at a time."""
    case = assessment.case
    if on_change := [each.spec for each in assessment.membership if reads_change(each.spec)]:
        size = min(_RECORDS_EACH, len(rehearsal.spare_rows(case)) // 3)
        return _of_one_round(case, on_change, 1, size, size // 2)
    size = min(_RECORDS_EACH, len(rehearsal.spare_rows(case)) // 2)
    plain = [spec for spec in quick_attacks(case, "model") if size and not spec.granted]
    if isinstance(case, PredictionsCase):
        return _best((spec, partial(rehearsal.planted_scores, case, spec)) for spec in plain)
    # An attack that has the base to compare with sees the members after a few steps.
    few_steps = [(1, size // 2, _STEPS_TO_MEMORISE // 5, _FAST)]
    many_steps = [(1, size, _STEPS_TO_MEMORISE, 1), (4, size // 4, _STEPS_TO_MEMORISE, 1)]
    return _best(
        (spec, partial(rehearsal.memorised_scores, case, spec, *way))
        for spec in plain
        for way in (few_steps if spec.carries_gate else many_steps)
        if not spec.carries_gate or any(each.spec == spec for each in assessment.membership)
    )


def control_of_rounds(assessment: Assessment) -> PositiveControl:
    """Its attacks on its own view in turn, until one finds the rehearsal's members."""
    case, view = assessment.case, assessment.name
    size = min(_RECORDS_EACH, len(rehearsal.spare_rows(case)) // 9)
    own = (each.spec for each in assessment.membership if each.spec.view == view)
    specs = [s for s in own if s.kind == "membership" and "training_recipe" not in s.granted]
    if not specs:
        reason = f"no membership attack with the view '{view}' was run on stored rounds"
        return PositiveControl(outcome="not run", reason=reason)
    control = _of_one_round(case, specs, _CLIENTS, size)
    strongest = next((spec for spec in specs if spec.carries_gate), None)
    if not (strongest and control.outcome == "found"):
        return control
    return control.model_copy(update={"at_real_size": _undefended(assessment, strongest)})


def _undefended(assessment: Assessment, spec: Spec) -> float | None:
    """Almost any attack finds the control's few records, so a low figure asks for more."""
    case, tprs = assessment.case, (trial.rates[0].tpr for trial in assessment.trials.values())
    if (highest := max((tpr.value for tpr in tprs if tpr), default=1)) >= LITTLE:
        return None
    if case.plan and not case.recipe.defences.uses:
        return highest  # It is its own rehearsal.
    # This one may be too large for the memory, and no figure rests on it.
    with suppress(InputError):
        if expected := at_real_size(case, spec, Defences(), rounds=rounds_of_a_client(case)):
            return expected.tpr
    return None


def _of_one_round(
    case: RunCase, specs: Iterable[Spec], clients: int, *sizes: int
) -> PositiveControl:
    options = rehearsal.plausible_recipes(case)[0]
    return _best(
        (spec, partial(rehearsal.rehearsed_scores, case, spec, clients, size, options, Defences()))
        for spec in specs
        for size in filter(None, sizes)
    )


def _best(
    attempts: Iterable[tuple[Spec, Callable[[], tuple[Floats, Floats] | None]]],
) -> PositiveControl:
    best = PositiveControl(outcome="not run", reason="there are too few non-members to rehearse on")
    for spec, rehearse in attempts:
        scores, reason = None, "the rehearsal could not be trained"
        try:
            scores = rehearse()
        except (OSError, WorkerError):
            raise
        except Exception as error:
            # The figures are sound without it, and no gate passes.
            reason = f"the rehearsal failed ({getattr(error, 'cause', repr(error)).rstrip('.')})"
        if scores is None:
            best = best if best.auc else PositiveControl(outcome="not run", reason=reason)
            continue
        members, outsiders = scores
        area, rate = auc(members, outsiders), max(RATES[0], 1 / (len(outsiders) + 1))
        found = area.value >= _FOUND_AUC and area.low > 0.5
        if best.auc is None or found or area.value > best.auc.value:
            tpr = share(Threshold.calibrated(outsiders, rate).flag(members))
            outcome: Any = "found" if found else "missed"
            best = PositiveControl(
                outcome=outcome, tpr=tpr, fpr_target=rate, auc=area, method=spec.name
            )
        if found:
            break
    return best
