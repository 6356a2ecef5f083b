"""`--records`: p-values for records whose membership is unknown."""

import csv
import io
from collections.abc import Sequence

from cia_cli.base.files import spreadsheet_text
from cia_cli.evaluation.audit.assessment import Assessment, rates_for
from cia_cli.evaluation.case import Target
from cia_cli.schema.documents.audit import RecordVerdict, UnknownRecords
from cia_cli.stats.thresholds import p_values

OPENING = "record,p_value,verdict,guess"


def judge_unknown(target: Target, assessments: Sequence[Assessment]) -> UnknownRecords | None:
    """By each adversary's strongest attack. The last adversary has the widest view."""
    rows, calibration = target.truth.rows("unknown"), target.rows("calibrate")
    if not (len(rows) and assessments):
        return None
    by_view = {
        each.name: p_values(each.strongest.scores[rows], each.strongest.scores[calibration])
        for each in assessments
    }
    widest, rate = assessments[-1], rates_for(target)[0]
    source = next((s for s in widest.sources if widest.link and s.spec is widest.link.source), None)
    records = []
    for place, p_value in enumerate(by_view[widest.name]):
        flagged = p_value <= rate * (1 + 1e-9)
        guess = source.scores[rows[place]].argmax() if source and flagged else None
        records.append(
            RecordVerdict(
                record=place,
                p_value=p_value,
                verdict="member" if flagged else "no evidence",
                p_values={view: values[place] for view, values in by_view.items()},
                guess=None if guess is None else target.truth.clients[guess],
            )
        )
    count = sum(record.verdict == "member" for record in records)
    return UnknownRecords(
        adversary=widest.name, fpr_target=rate, count=len(rows), flagged=count, records=records
    )


def as_csv(unknown: UnknownRecords) -> bytes:
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow([*OPENING.split(","), *(f"{v}_p_value" for v in unknown.records[0].p_values)])
    for each in unknown.records:
        guess = spreadsheet_text(each.guess or "")
        writer.writerow([each.record, each.p_value, each.verdict, guess, *each.p_values.values()])
    return content.getvalue().encode()
