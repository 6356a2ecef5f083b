"""Are a person's rows on one side, and do the tests count each person once?"""

import shlex
from collections.abc import Iterator

from cia_cli.base.errors import listed
from cia_cli.checks.base import Inspection, check
from cia_cli.data.caveats import related
from cia_cli.schema.documents.premises import Premise, Status


@check()
def people_kept_together(inspection: Inspection) -> Iterator[Premise]:
    case, column = inspection.case, inspection.case.dataset.group_column
    if repeating := case.dataset.repeating:
        cause = f"the column {listed(repeating)} repeats as a person's identifier would"
        again = "give" if case.is_attached else "train again with"
        remedy = f"If it is one, {again} --group-column {shlex.quote(repeating[0])}."
        yield Premise.of("independence", "open", cause, remedy)
    # What is learnt of a person helps their other rows, which use up the false alarms allowed.
    if (relatives := related(case.dataset, case.truth)).mean() >= inspection.lowest_rate / 2:
        status: Status = "failed" if case.profile.data.group_column else "open"
        cause = f"{relatives.sum():,} of {len(relatives):,} non-members have a member's {column}"
        remedy = "Give non-members from people who have no row among the members."
        yield Premise.of("independence", status, cause, remedy)
    if column:
        yield Premise.of("independence", "known", f"rows with one {column} are kept together")
    else:
        yield Premise.of("independence", "shown", "no column repeats as an identifier would")
