"""Can a table of predictions be judged without reference models that trained on none of its rows?

Only if the members do so little better than the others that references could not add much.
"""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Floats, Ints
from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.stats.intervals import auc, auc_by_group
from cia_cli.verdict.limits import Limit

# With references, a TPR rose above chance by up to 1.4 times as much as the AUC of the plain loss
# in benchmarks/reference_gain.py. Taking the upper end of that AUC leaves further room.
_GAIN = 1.5
# Like models agree far more than this, and outputs of other rows not at all.
_ALIKE = 0.2
# With no gate, the question is whether the leak could be of the severity `high`.
_USUAL = Limit.named("model.tpr", 0.1)


@check()
def enough_without_references(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    if not isinstance(case, PredictionsCase):
        return
    rows = case.rows("evaluate", "calibrate", "select", "fit")
    records, member = case.dataset.records[rows], case.truth.member[rows]
    models = records.stored.unbind(1)[: 1 + case.references]
    own, *others = (case.task.margins(each, records.labels).numpy() for each in models)
    if others and case.knows_inputs:
        others = [np.mean(others, axis=0)]  # Each is pieced together from the same clones.
    gap = auc_by_group(own, member, case.units[rows])
    labels, others = case.dataset.label_groups[rows][~member], [each[~member] for each in others]
    # A reference that trained on the non-members fits them as the model fits its members.
    halfway = 0.5 + max(gap.value - 0.5, 0) / 2
    if not others:
        lack = "there is no reference"
    elif not case.knows_inputs and any(auc(each, own[~member]).low > halfway for each in others):
        lack = "a reference seems to have trained on these rows"
    elif any(_agreement(each, own[~member], labels) < _ALIKE for each in others):
        lack = "a reference does not find the same rows hard as the model does"
    else:
        return
    for limit in inspection.limits_on("model") or [_USUAL]:
        if (reach := min(limit.chance + _GAIN * (gap.high - 0.5), 1)) > limit.value:
            yield Premise.of(
                "power",
                "open",
                f"{lack}, and an attacker with a sound one could bring {limit.name} to {reach:.2f}",
                case.to_get_references,
            )


def _agreement(first: Floats, second: Floats, labels: Ints) -> float:
    """The correlation of their ranks, apart from what the label explains."""
    ranks, counts = stats.rankdata([first, second], axis=1), np.maximum(np.bincount(labels), 1)
    a, b = (each - (np.bincount(labels, each) / counts)[labels] for each in ranks)
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-9))
