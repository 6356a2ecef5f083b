"""Near-copies of members among the non-members. They score as members, and raise the threshold."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cia_cli.core.records import Records
from cia_cli.evaluation.run_case import RunCase
from cia_cli.schema.documents.audit import Problem

_MOST_MEMBERS, _MOST_OTHERS, _WIDTH, _WORD_BINS = 20_000, 4000, 128, 1024
# Of the usual distance from one member to the next: rounded by an export, or compressed again.
_NEAR = (0.03, 0.3)
_LEVEL = 0.005


def near_copies(case: RunCase) -> Iterator[Problem]:
    """Only an excess counts: members may have as many near neighbours among themselves."""
    dataset, outsiders = case.dataset, case.rows("evaluate", "calibrate", member=False)
    members = dataset.in_content_order(np.flatnonzero(case.truth.member))[:_MOST_MEMBERS]
    # Exact copies are counted elsewhere.
    outsiders = outsiders[~np.isin(dataset.content_rank[outsiders], dataset.content_rank[members])]
    if not len(outsiders := outsiders[:_MOST_OTHERS]):
        return
    points = _points(dataset.records[np.concatenate([members, outsiders])])
    inside, outside = points[: len(members)], points[len(members) :]
    among, across = _nearest(inside[:_MOST_OTHERS], inside, 2), _nearest(outside, inside, 1)
    for near in (share * among.median() for share in _NEAR):
        table = [[int((d < near).sum()), int((d >= near).sum())] for d in (across, among)]
        if stats.fisher_exact(table, alternative="greater").pvalue < _LEVEL:
            yield Problem(
                cause=f"{table[0][0]:,} of {len(across):,} non-members are near-copies of members",
                advice="They hide the leak. Take them out, or give others that never trained.",
            )
            return


def _points(records: Records) -> Tensor:
    if records.stored.dtype == torch.int64:
        words = records.stored.flatten(1) % _WORD_BINS
        values = torch.zeros(len(words), _WORD_BINS).scatter_(1, words, 1.0)
    else:
        values = records.stored.flatten(1).float()
        values = (values - values.mean(dim=0)).div_(values.std(dim=0).clamp_min(1e-12))
    if values.shape[1] <= _WIDTH:
        return values
    return values @ torch.randn(values.shape[1], _WIDTH, generator=torch.Generator().manual_seed(0))


def _nearest(points: Tensor, among: Tensor, rank: int) -> Tensor:
    parts = (torch.cdist(part, among).kthvalue(rank, dim=1).values for part in points.split(512))
    return torch.cat(list(parts))
