"""The site of each record, and the sets of records that are alike enough to be compared."""

from collections.abc import Sequence

import numpy as np

from cia_cli.base.arrays import Ints
from cia_cli.sources.run_case import RunCase


def sites_of(case: RunCase, rows: Ints) -> tuple[Ints, Sequence[str]]:
    """Each row's place among the names. A non-member has -1, unless the data gives its site."""
    sites = case.dataset.sites
    if sites is None or len(sites) <= case.truth.rows("calibrate").max():
        return case.truth.owner[rows], case.truth.clients
    names, places = np.unique(sites, return_inverse=True)
    return places[rows], names.tolist()


def strata_of(case: RunCase, rows: Ints) -> Ints:
    """A number for each label and site. Sites that lack members or non-members are pooled."""
    sites, member = sites_of(case, rows)[0], case.truth.member[rows]
    sites = np.where(np.isin(sites, np.intersect1d(sites[member], sites[~member])), sites + 1, 0)
    labels = case.dataset.label_groups[rows]
    return np.asarray(sites * (labels.max() + 1) + labels)
