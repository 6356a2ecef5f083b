"""Do the non-members come from the members' source? If not, that alone can tell them apart."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.premises import Premise

# Honest sets differ this much once in a hundred times, and then the user has to decide.
_DOUBTFUL, _LEVEL = 0.01, 0.001
_REMEDY = "Draw both sets from one source, and give them as the model saw them."


@check()
def alike_without_the_model(inspection: Inspection) -> Iterator[Premise]:
    if (blind := inspection.findings.blind) is None:
        if not inspection.case.is_attached:
            yield Premise.of("non-members", "known", "both sets were drawn from one source by cia")
        return
    found = f"without the model, the two sets are told apart with an AUC of {blind.auc.value:.2f}"
    if blind.sets_differ:
        yield Premise.of("non-members", "failed", f"{found}, so they differ in source", _REMEDY)
    elif (blind.p_value or 0) < _DOUBTFUL:
        yield Premise.of("non-members", "open", f"{found}, which chance seldom gives", _REMEDY)
    else:
        yield Premise.of("non-members", "shown", "without the model, the two sets look alike")


@check()
def alike_in_sites(inspection: Inspection) -> Iterator[Premise]:
    """The verdict allows for sites that have both sets. One threshold for all of them does not."""
    case = inspection.case
    rows = case.one_of_each_unit(case.rows("evaluate", "calibrate", "select", "fit"))
    sites, member = case.sites_of(rows)[0], case.truth.member[rows]
    if not case.is_attached or sites.min() < 0 or member.all() or not member.any():
        return
    counts = stats.contingency.crosstab(member, sites).count
    if stats.chi2_contingency(counts).pvalue < _LEVEL:
        elsewhere = np.isin(sites[~member], sites[member], invert=True).mean() > 0.5
        cause = "the non-members come from other sites than the members, or in other shares"
        yield Premise.of("non-members", "failed" if elsewhere else "open", cause, _REMEDY)
