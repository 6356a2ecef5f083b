"""Whoever has both a fine-tune and its public base can read the change. Was the right one read?"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import stats

from cia_cli.base.references import is_on_hub
from cia_cli.checks.base import Inspection, check
from cia_cli.core.weights import Weights, moved_rows
from cia_cli.models.pretrained import TIMM_PREFIX
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.run_case import Base, RunCase

_LEVEL, _RECORDS = 0.001, 200
# So many rows of an embedding, which no record here reads, would not all have trained.
_MANY_ROWS, _NEARLY_ALL = 1000, 0.99
_NAME_IT = "Name the weights that it began from with --base."

_view = partial(Premise.of, "view", adversaries=("model",))


@check(reads="weights")
def public_base(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    if case.base is None:
        if cause := _why_there_may_be_one(case):
            cause += ". Whoever has the base can read what the training changed"
            yield _view("open", cause, _NAME_IT, vouch="no-base")
        return
    checkpoints = f" and {len(case.checkpoints) - 1:,} checkpoint(s)" * bool(case.checkpoints)
    yield _view("shown", f"the attacks were also given the base, {case.base.name}{checkpoints}")
    if any("lora_B" in name for name in case.base.new):
        cause = "both halves of the adapter began at random, which hides part of its change"
        remedy = "Merge it with merge_and_unload(), and audit that against the base."
        yield Premise.of("power", "open", cause, remedy, adversaries=("model",))
    # Noise moves every row and harms the fit, and a simulation's base is beyond doubt.
    if not (case.plan or case.declared_defences):
        yield from _doubts(case, case.base)


def _why_there_may_be_one(case: RunCase) -> str | None:
    name = case.architecture.name
    if case.unfit_base:
        return case.unfit_base
    if case.is_finished or is_on_hub(name) or name.startswith(TIMM_PREFIX) or case.private_base:
        return "the training may have begun from public weights"
    return None


def _doubts(case: RunCase, base: Base) -> Iterator[Premise]:
    """A base can lie near the weights and still be another: a sibling, or a later model."""
    start, end = base.weights(), case.rounds[-1].result()
    rows = case.rows("evaluate", member=True)[:_RECORDS]
    before, after = (case.signals.losses(each, case.dataset.records[rows]) for each in (start, end))
    if stats.ttest_rel(after, before, alternative="greater").pvalue < _LEVEL:
        cause = f"the model does worse on its members than the base {base.name} does"
        remedy = f"{_NAME_IT} Check also that the records are read as the training read them."
        yield Premise.of("model", "open", cause, remedy)
    if _is_a_sibling(case, start, end):
        cause = f"every row of the embedding differs from {base.name}'s, even unused tokens'"
        remedy = f"{_NAME_IT} It may be another version of that model."
        yield Premise.of("model", "open", cause, remedy, adversaries=("model",))
    if base.is_exact:
        rows = case.rows("evaluate", "calibrate")
        if case.chance_of(-case.signals.losses(start, case.dataset.records[rows]), rows) < _LEVEL:
            cause = f"{base.name} already knows the members, so the training began earlier"
            yield _view("open", cause, _NAME_IT, vouch="no-base")


def _is_a_sibling(case: RunCase, start: Weights, end: Weights) -> bool:
    if (table := case.signals.embedding) is None:
        return False
    if moved_rows(start[table], end[table]).float().mean() < _NEARLY_ALL:
        return False
    read = np.unique(case.signals.rows_read(end, case.dataset.records))
    return len(start[table]) - len(read) > max(_MANY_ROWS, len(start[table]) / 2)
