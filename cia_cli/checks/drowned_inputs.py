"""A code such as 999999 for a missing value leaves a simulated model blind to the real values."""

from collections.abc import Iterator

import numpy as np

from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.premises import Premise

# The usual values' range over the standard deviation. Even incomes stay far above this.
_DROWNED = 0.002


@check(reads="weights")
def drowned_inputs(inspection: Inspection) -> Iterator[Premise]:
    inputs = inspection.case.records("evaluate", "fit", member=True).stored
    if inspection.case.is_attached or inputs.ndim != 2 or not inputs.is_floating_point():
        return
    usual = np.ptp(np.quantile(inputs.numpy(), [0.25, 0.75], axis=0), axis=0)
    if count := ((usual > 0) & (usual < _DROWNED * inputs.numpy().std(axis=0))).sum():
        cause = f"a few huge values drown all others in {count} input(s), so the model learns less"
        remedy = "Leave such cells empty if they are codes for missing values, or else cap them."
        yield Premise.of("power", "open", cause, remedy)
