"""The threshold rule of ti-ga's paper, on ti-ga's statistics.

A case is one block of one scope. Keep the cases where members did better than non-members. For
each measure choose the statistic with more kept cases; the mean of the members' values in those
cases is its threshold. A picture is a member if any measure passes in scope `total`, the scope in
which the paper did best. The rule has no stated false-positive rate.

Readings of the paper: query-to-generated pairs are used, and `over` is taken as a share of the
pictures in the scope, since counts from scopes of different sizes have no meaningful mean.
"""

from collections.abc import Callable, Sequence

import numpy as np

from cia_cli.t2i import Context, Evidence, Query

from . import PaperRuleOptions
from .measures import MEASURES, SCOPES, STATISTICS


def paper_rule(context: Context, queries: Sequence[Query], _: PaperRuleOptions) -> list[Evidence]:
    return [Evidence(0, _cases(query.evidence["ti-ga"])) for query in queries]


def fit(
    members: Sequence[Evidence], non_members: Sequence[Evidence], options: PaperRuleOptions
) -> Callable[[Evidence], float]:
    """The fitted function gives the largest margin over a threshold, in standard deviations."""
    thresholds, groups = {}, (members[: options.pictures], non_members[: options.pictures])
    for measure in MEASURES:
        kept, spread = {}, {}
        for key in (f"{measure}.{statistic}" for statistic in STATISTICS):
            inside, outside = (np.array([one.features[key] for one in each]) for each in groups)
            kept[key] = inside.mean(axis=0)[inside.mean(axis=0) > outside.mean(axis=0)]
            spread[key] = np.concatenate([inside, outside])[:, 0].std() or 1
        chosen = max(kept, key=lambda key: len(kept[key]))
        if len(kept[chosen]):
            thresholds[chosen] = (kept[chosen].mean(), spread[chosen])

    def margin(one: Evidence) -> float:
        margins = ((one.features[key][0] - at) / unit for key, (at, unit) in thresholds.items())
        return float(max(margins, default=-1))

    return margin


def _cases(found: Evidence) -> dict[str, list[float]]:
    """Each statistic of each measure in every case, `total` first."""
    cases = {}
    sizes = np.concatenate([found.features[f"pictures.{scope}"] for scope in SCOPES])
    for measure in MEASURES:
        for statistic in STATISTICS:
            key = f"{measure}.{statistic}"
            values = np.concatenate([found.features[f"query.{key}.{scope}"] for scope in SCOPES])
            cases[key] = (values / sizes if statistic == "over" else values).tolist()
    return cases
