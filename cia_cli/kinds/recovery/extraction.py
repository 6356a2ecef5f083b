"""Training text that a language model repeats (Hayes et al., arXiv 2410.19482).

Given a record's start, greedy decoding writes its next tokens exactly if each is the model's first
guess. Sampling writes them with the product q of their probabilities, and so within n tries with
probability 1 - (1 - q)^n. The outputs that the membership attacks use hold both: nothing is
generated.
"""

import numpy as np
from scipy.stats import fisher_exact

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.references import is_on_hub
from cia_cli.core.weights import Weights
from cia_cli.kinds.base import common_fields
from cia_cli.models.architecture import initial_weights
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.recovery import ExtractionDocument, ExtractionFigures, Repeated
from cia_cli.signals.continuations import continuations
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import share_by_group
from cia_cli.verdict.leaks import FOR_OTHERS

_TRIES, _PROBED = 100, 4


def writes_text(case: RunCase) -> bool:
    """Whether the model writes token by token, and its outputs are those of `LanguageModel`."""
    if case.task.form.fills_gaps or not (case.task.form.generates and "weights" in case.offers):
        return False
    some = case.records("evaluate")[:1]
    width = case.signals.logits(case.rounds[-1].result(), some).shape[1]
    return some.stored.shape == some.labels.shape and width == 3 * (some.labels.shape[1] - 1)


def extraction_document(case: RunCase) -> ExtractionDocument:
    evaluated, model = case.rows("evaluate"), case.rounds[-1].result()
    asked = continuations(case.dataset.records[evaluated], case.records("fit", member=False))
    rows, asked = evaluated[asked.any(axis=1)], asked[asked.any(axis=1)]
    member, base = case.truth.member[rows], _base(case, model)

    def chances(weights: Weights | None, among: Flags) -> Floats:
        """Records x 2: that each is repeated by greedy decoding, and within the tries."""
        if weights is None or not among.any():
            return np.empty((0, 2))
        outputs = case.signals.logits(weights, case.dataset.records[rows[among]])
        log_p, _, is_first = outputs.reshape(len(outputs), -1, 3).transpose(2, 0, 1)
        counted = asked[among, 1:]
        q = np.exp(log_p.sum(axis=1, where=counted))
        return np.column_stack([is_first.all(axis=1, where=counted), 1 - (1 - q) ** _TRIES])

    sides = {"members": (model, member), "non_members": (model, ~member), "base": (base, member)}
    found = {name: (chances(*side), rows[side[1]]) for name, side in sides.items()}

    def shares(way: int) -> dict[str, Figure | None]:
        return {n: share_by_group(each[:, way], case.units[r]) for n, (each, r) in found.items()}

    figures = ExtractionFigures(
        **shares(0),
        sampled=Repeated(**shares(1)),
        tries=_TRIES,
        tokens=round(np.median(asked.sum(axis=1))) if len(rows) else None,
        too_short=len(evaluated) - len(rows),
        leak=_beyond_chance(case, found["members"], found["non_members"]),
    )
    counted = {"members": int(member.sum()), "non_members": int((~member).sum()), "calibration": 0}
    fields = common_fields(case, [], evaluated, None, None, **counted)
    return ExtractionDocument(**fields, extraction=figures)


def _beyond_chance(case: RunCase, *sides: tuple[Floats, Ints]) -> bool:
    """An exact test, since few records may be repeated. One record stands for each group."""
    firsts = (chances[np.isin(rows, case.one_of_each_unit(rows)), 0] for chances, rows in sides)
    counts = [[each.sum(), len(each) - each.sum()] for each in firsts]
    return bool(fisher_exact(counts, alternative="greater").pvalue <= FOR_OTHERS)


def _base(case: RunCase, model: Weights) -> Weights | None:
    """None where it is the model itself, or where the model's own code draws it at random."""
    some = case.records("evaluate", member=True)[:_PROBED]
    try:
        base = case.signals.base_model()
    except NotApplicableError:
        return None
    outputs, is_drawn = case.signals.logits(base, some), False
    if not (is_on_hub(case.architecture.name) or case.profile.model.base):
        redrawn = initial_weights(case.architecture, 1, case.runtime)
        is_drawn = not _alike(outputs, case.signals.logits(redrawn, some))
    return None if is_drawn or _alike(outputs, case.signals.logits(model, some)) else base


def _alike(outputs: Floats, others: Floats) -> bool:
    """Batches of other sizes round differently."""
    return np.allclose(outputs[:, ::3], others[:, ::3], rtol=0, atol=1e-4)
