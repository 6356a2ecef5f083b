"""Are there non-members enough to set the false-positive rates that are asked about?"""

from collections.abc import Iterator

from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.documents.premises import Premise
from cia_cli.stats.thresholds import calibration_needed


@check()
def enough_records(inspection: Inspection) -> Iterator[Premise]:
    have = len(inspection.case.truth.rows("calibrate"))
    yield Premise.of("size", "shown", f"{have:,} non-members set the threshold")
    for name in (adversary.name for adversary in inspection.tested):
        rates = [limit.rate for limit in inspection.limits_on(name)] or [RATES[0]]
        rate = min(filter(None, rates), default=None)
        if rate and have < (needed := calibration_needed(rate)):
            cause = (
                f"a false-positive rate of {100 * rate:g}% takes {needed:,.0f} non-members to set "
                f"its threshold, and there are {have:,}"
            )
            more = "--non-members" if inspection.case.is_attached else "split.test"
            remedy = f"Make {more} {needed / have:.1f} times as large, or more."
            if any(each.code == "quick" for each in inspection.case.caveats):
                remedy = "Audit without --quick, which takes a sample."
            yield Premise.of("size", "open", cause, remedy, adversaries=(name,))
