"""`--records`: p-values for records whose membership is unknown."""

from collections.abc import Sequence

import numpy as np

from cia_cli.base.arrays import Flags, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.files import as_csv
from cia_cli.checks.blind import unlike
from cia_cli.data.variants import Variants, label_names
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.membership import by_value, rates_for
from cia_cli.schema.documents.audit import RecordVerdict, UnknownRecords
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.thresholds import p_values

OPENING = "record,p_value,verdict,guess"
_MOST_SEARCHED, _FEWEST_OF_ITS_LABELS = 1000, 30


def judge_unknown(case: RunCase, assessments: Sequence[Assessment]) -> UnknownRecords | None:
    """By each adversary's strongest attack. The last adversary has the widest view."""
    rows, calibration = case.truth.rows("unknown"), case.rows("calibrate")
    if not (len(rows) and assessments):
        return None
    widest, rate, records = assessments[-1], rates_for(case)[0], []
    attacks = {each.name: each.strongest for each in assessments}
    labels: list[str | None] = [None] * len(rows)
    if case.dataset.unlabelled:
        attacks = {each.name: each.searcher for each in assessments if each.searcher}
        if widest.name not in attacks:
            raise NotApplicableError(
                f"{widest.strongest.spec.name} cannot try labels, and the records have none.",
                "Give them a label column, or let another attack run too.",
            )
        # The calibration records get the same search, or the best of many would look like a member.
        variants = Variants.of(case.dataset, label_names(case.dataset)[0])
        both = np.concatenate([rows, calibration[:_MOST_SEARCHED]])
        searched = {a: by_value(case, a.spec, variants, both) for a in set(attacks.values())}
        scores = {attack: each.max(axis=1) for attack, each in searched.items()}
        best = searched[attacks[widest.name]][: len(rows)].argmax(axis=1)
        labels, owners = [variants.names[place] for place in best], None
        if source := widest.best_source:
            likeliest = variants.every(rows)[best * len(rows) + np.arange(len(rows))]
            owners = np.asarray(case.attack(source.spec, likeliest))
    else:
        scores = {a: a.answer[np.concatenate([rows, calibration])] for a in attacks.values()}
        owners = widest.best_source.answer[rows] if widest.best_source else None
    by_view = {view: p_values(*np.split(scores[a], [len(rows)])) for view, a in attacks.items()}
    strange = _unlike_non_members(case, rows)
    for place, p_value in enumerate(by_view[widest.name]):
        flagged = p_value <= rate * (1 + 1e-9) and not strange[place]
        guess = owners[place].argmax() if owners is not None and flagged else None
        records.append(
            RecordVerdict(
                record=place,
                p_value=p_value,
                verdict="member" if flagged else "not judged" if strange[place] else "no evidence",
                p_values={view: values[place] for view, values in by_view.items()},
                guess=None if guess is None else case.truth.clients[guess],
                label=labels[place] if flagged else None,
            )
        )
    return UnknownRecords(
        adversary=widest.name,
        fpr_target=rate,
        count=len(rows),
        flagged=sum(record.verdict == "member" for record in records),
        unlike=int(strange.sum()),
        records=records,
    )


def _unlike_non_members(case: RunCase, rows: Ints) -> Flags:
    """A p-value compares a record with the non-members, so it holds only for records like them."""
    dataset, others = case.dataset, case.rows("evaluate", "calibrate", "fit", member=False)
    like = np.isin(dataset.label_groups[others], dataset.label_groups[rows])
    if like.sum() >= _FEWEST_OF_ITS_LABELS and not dataset.unlabelled:
        others = others[like]
    order = np.argsort(dataset.content_rank[rows])
    return unlike(dataset.records[rows[order]], dataset.records[others])[np.argsort(order)]


def p_value_csv(unknown: UnknownRecords, with_labels: bool) -> bytes:
    columns = [*OPENING.split(","), *(f"{view}_p_value" for view in unknown.records[0].p_values)]
    rows: list[list[object]] = [
        [r.record, r.p_value, r.verdict, r.guess, *r.p_values.values(), r.label]
        for r in unknown.records
    ]
    width = len(columns) + (with_labels and any(r.label is not None for r in unknown.records))
    rows.insert(0, [*columns, "label"])
    return as_csv(row[:width] for row in rows)
