"""Copies of members among the non-members. They score as members do, and raise the threshold."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from cia_cli.base.arrays import Flags, Ints
from cia_cli.base.streamed import reduced
from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.documents.premises import Premise, Status
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.stats.intervals import proportion

_MOST_MEMBERS, _MOST_OTHERS, _WIDTH, _WORD_BINS, _BLOCK = 20_000, 4000, 128, 1024, 256
# Of the usual distance from one member to the next: rounded by an export, or compressed again.
_NEAR = (0.03, 0.3)
_LEVEL = 0.005
# Random axes for more pixels than these would take much memory, and their moments two more passes.
_LARGE_PICTURE = 3 * 64 * 64
# A twin is ten times nearer than the 16th neighbour, though it differs in many of its inputs.
_NEIGHBOURS, _FAR_NEARER, _MANY_INPUTS = 16, 0.1, 8
_REMEDY = (
    "They hide the leak. Take them out, or keep each record's copies on one side of the split, as "
    "--group-column does."
)


@check()
def exact_copies(inspection: Inspection) -> Iterator[Premise]:
    """Where records repeat by nature, members repeat each other as often, and the user decides."""
    case = inspection.case
    members = case.copies[case.truth.member]
    copied = np.isin(case.copies[case.rows("evaluate", "calibrate", member=False)], members)
    if copied.mean() < inspection.lowest_rate / 2:
        return
    _, places, counts = np.unique(members, return_inverse=True, return_counts=True)
    status: Status = "failed" if _more_often(copied, counts[places] > 1) else "open"
    what, remedy = "are copies of members", _REMEDY
    if isinstance(case, PredictionsCase) and not case.knows_inputs:
        what = "have the very outputs and label of a member"
        remedy += " If the model has few outputs, as a tree, add --set predictions.exact=true."
    cause = f"{copied.sum():,} of {len(copied):,} non-members {what}"
    yield Premise.of("non-members", status, cause, remedy)


@check(reads="weights")
def near_copies(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    dataset, outsiders = case.dataset, case.rows("evaluate", "calibrate", member=False)
    members = dataset.in_content_order(np.flatnonzero(case.truth.member))[:_MOST_MEMBERS]
    outsiders = outsiders[~np.isin(dataset.content_rank[outsiders], dataset.content_rank[members])]
    if not len(outsiders := outsiders[:_MOST_OTHERS]):
        return
    stored = dataset.records.stored
    rows, shape = np.concatenate([members, outsiders]), dataset.records.shape
    is_large = len(shape) == 3 and stored.dtype != torch.int64 and np.prod(shape) > _LARGE_PICTURE
    points = _sketched(dataset.records[rows].stored) if is_large else _points(stored, rows)
    inside, outside = points[: len(members)], points[len(members) :]
    across, places = _nearest(outside, inside)
    near = (across[:, 0] < _FAR_NEARER * across[:, -1]).numpy()
    pairs = zip(outsiders[near], members[places[:, 0].numpy()][near], strict=True)
    count = _twins([int((stored[a] != stored[b]).sum()) for a, b in pairs], len(outsiders))
    excess = 0
    if case.is_attached or dataset.train_size < len(dataset.records):
        excess = _excess(across[:, 0], _nearest(inside[:_MOST_OTHERS], inside)[0][:, 1])
    if count := max(count, excess):
        cause = f"{count:,} of {len(outsiders):,} non-members are near-copies of members"
        yield Premise.of("non-members", "failed" if excess else "open", cause, _REMEDY)


def _excess(across: Tensor, among: Tensor) -> int:
    """Those near a member, if more are than among the members themselves."""
    for near in (share * among.median() for share in _NEAR):
        if _more_often((across < near).numpy(), (among < near).numpy()):
            return int((across < near).sum())
    return 0


def _more_often(first: Flags, second: Flags) -> bool:
    table = [[int(each.sum()), int((~each).sum())] for each in (first, second)]
    return bool(stats.fisher_exact(table, alternative="greater").pvalue < _LEVEL)


def _twins(differing: list[int], among: int) -> int:
    """Copies made before the split leave no excess, but stand out from their neighbourhood.

    `differing` counts, for each record that does so, the inputs in which it is unlike its nearest.
    Rows of a table often agree in all but a few inputs, and by chance nearly in those.
    """
    count = sum(each >= _MANY_INPUTS for each in differing)
    return count if proportion(count, among).low >= RATES[0] / 2 else 0


def _sketched(pictures: Tensor) -> Tensor:
    """Sums of pixels with random signs. They keep distances as random axes do, in one pass."""
    size, generator = pictures.shape[1:].numel(), torch.Generator().manual_seed(0)
    signs = torch.randint(2, (size,), generator=generator) * 2.0 - 1

    def sums(some: Tensor) -> Tensor:
        signed = nn.functional.pad(some.flatten(1) * signs, (0, -size % _WIDTH))
        return signed.view(len(some), -1, _WIDTH).sum(dim=1)

    points = reduced(pictures, sums)
    return points - points.mean(dim=0)


def _points(stored: Tensor, rows: Ints) -> Tensor:
    """In blocks, since many pictures would not fit as floats."""
    parts = torch.from_numpy(rows).split(_BLOCK)

    def values() -> Iterator[Tensor]:
        for part in (stored[block].reshape(len(block), -1) for block in parts):
            if stored.dtype == torch.int64:
                yield torch.zeros(len(part), _WORD_BINS).scatter_(1, part % _WORD_BINS, 1.0)
            else:
                yield part.float()

    mean = torch.stack([part.sum(dim=0) for part in values()]).sum(dim=0) / len(rows)
    spread = torch.ones_like(mean)
    if stored.dtype != torch.int64:
        squares = torch.stack([(part - mean).square().sum(dim=0) for part in values()]).sum(dim=0)
        spread = (squares / len(rows)).sqrt().clamp_min(1e-12)
    axes = torch.eye(min(len(mean), _WIDTH))
    if len(mean) > _WIDTH:
        axes = torch.randn(len(mean), _WIDTH, generator=torch.Generator().manual_seed(0))
    return torch.cat([(part - mean) / spread @ axes for part in values()])


def _nearest(points: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """The distances to each point's nearest neighbours, ascending, and their places."""
    count = min(_NEIGHBOURS, len(among))
    parts = [torch.cdist(part, among).topk(count, largest=False) for part in points.split(_BLOCK)]
    return torch.cat([p.values for p in parts]), torch.cat([p.indices for p in parts])
