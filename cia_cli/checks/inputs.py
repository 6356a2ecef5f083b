"""An estimator's inputs, under the checks that a network's records get."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import stats

from cia_cli.checks.base import Inspection, check
from cia_cli.checks.blind import blind_control_of_records
from cia_cli.checks.copies import near_copies
from cia_cli.checks.likeness import alike_without_the_model
from cia_cli.core.records import Records
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.estimator_case import EstimatorCase

# A model's loss on its own members is seldom higher than a stranger's, and not by a quarter.
_FAR_WORSE, _LEVEL = 1.25, 0.001


@check()
def inputs_alike(inspection: Inspection) -> Iterator[Premise]:
    if isinstance(case := inspection.case, EstimatorCase):
        yield from case.about_inputs(lambda inputs: _compared(inspection, inputs))


@check()
def fed_as_in_training(inspection: Inspection) -> Iterator[Premise]:
    """Inputs that miss a scaling, say, hide the leak. Clones learn them as they are."""
    if not (isinstance(case := inspection.case, EstimatorCase) and case.references):
        return
    members = case.dataset.records[np.flatnonzero(case.truth.member)]
    outputs = members.stored.unbind(1)[: 1 + case.references]
    own, *others = (case.task.precise_losses(each, members.labels).numpy() for each in outputs)
    allowed = _FAR_WORSE * np.mean(others, axis=0)
    if stats.ttest_rel(own, allowed, alternative="greater").pvalue < _LEVEL:
        cause = "the estimator fits the members far worse than clones that never met them"
        remedy = (
            "Give the records as it got them in training: scaled alike, and in the same columns."
        )
        yield Premise.of("model", "open", cause, remedy)


def _compared(inspection: Inspection, inputs: Records) -> Iterator[Premise]:
    """Later audits rely on the answer, so it takes in the rows that a quick one leaves out."""
    case, findings = inspection.case, inspection.findings
    if len(case.truth.rows("unused")):
        role = np.where(case.truth.role == "unused", "evaluate", case.truth.role)
        case = replace(case, truth=replace(case.truth, role=role))
        sides = (case.rows("evaluate", "calibrate", "fit", member=m) for m in (True, False))
        blind = blind_control_of_records(*(inputs[case.one_of_each_unit(r)] for r in sides))
        findings = findings.model_copy(update={"blind": blind})
    yield from alike_without_the_model(replace(inspection, findings=findings))
    for part in (inputs.stored, *inputs.fields.values()):
        dataset = replace(case.dataset, records=Records(part, inputs.labels))
        yield from near_copies(replace(inspection, case=replace(case, dataset=dataset)))
