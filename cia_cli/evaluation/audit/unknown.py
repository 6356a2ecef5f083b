"""`--records`: p-values for records whose membership is unknown."""

from collections.abc import Sequence

from cia_cli.base.files import as_csv
from cia_cli.evaluation.audit.assessment import Assessment
from cia_cli.evaluation.kinds.membership import rates_for
from cia_cli.evaluation.run_case import RunCase
from cia_cli.schema.documents.audit import RecordVerdict, UnknownRecords
from cia_cli.stats.thresholds import p_values

OPENING = "record,p_value,verdict,guess"


def judge_unknown(case: RunCase, assessments: Sequence[Assessment]) -> UnknownRecords | None:
    """By each adversary's strongest attack. The last adversary has the widest view."""
    rows, calibration = case.truth.rows("unknown"), case.rows("calibrate")
    if not (len(rows) and assessments):
        return None
    by_view = {
        each.name: p_values(each.strongest.answer[rows], each.strongest.answer[calibration])
        for each in assessments
    }
    widest, rate = assessments[-1], rates_for(case)[0]
    source, records = widest.best_source, []
    for place, p_value in enumerate(by_view[widest.name]):
        flagged = p_value <= rate * (1 + 1e-9)
        guess = source.answer[rows[place]].argmax() if source and flagged else None
        records.append(
            RecordVerdict(
                record=place,
                p_value=p_value,
                verdict="member" if flagged else "no evidence",
                p_values={view: values[place] for view, values in by_view.items()},
                guess=None if guess is None else case.truth.clients[guess],
            )
        )
    count = sum(record.verdict == "member" for record in records)
    return UnknownRecords(
        adversary=widest.name, fpr_target=rate, count=len(rows), flagged=count, records=records
    )


def p_value_csv(unknown: UnknownRecords) -> bytes:
    columns = [*OPENING.split(","), *(f"{view}_p_value" for view in unknown.records[0].p_values)]
    rows = (
        [r.record, r.p_value, r.verdict, r.guess, *r.p_values.values()] for r in unknown.records
    )
    return as_csv([columns, *rows])
