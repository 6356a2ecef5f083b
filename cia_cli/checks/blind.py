"""The blind control: can members be told from non-members without the model?

Kernel ridge regression, cross-validated: on the colour, layout, sharpness and size of pictures, on
the words of texts and captions, and on numbers as they are. Its predictions are linear in the
labels, so the same fit serves hundreds of shuffles of them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import stats
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from sklearn.preprocessing import StandardScaler
from torch import nn

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.streamed import mapped, reduced
from cia_cli.checks.looks import LARGEST_SIDE, looks
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.data.guards import MAX_CLASSES
from cia_cli.diffusion.pictures import Picture
from cia_cli.schema.documents.audit import BlindControl
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.t2i import T2IBlindControl
from cia_cli.stats.intervals import TAIL, auc

FOLDS = 5
_SHUFFLES = 300
# The kernel is pictures x pictures. This many already show a gap of 0.03 in AUC.
_MOST_ON_A_SIDE, _MOST_TRIED = 1000, 5000
_TOPICS = 16
# A difference withholds the verdict, and nobody can vouch against it. So it must be beyond doubt.
_LEVEL = 0.001


def blind_control(
    members: Sequence[Picture],
    non_members: Sequence[Picture],
    resolution: int,
    captions: bool = True,
) -> T2IBlindControl:
    if min(len(members), len(non_members)) < FOLDS:
        return T2IBlindControl(auc=None, sets_differ=None)
    members, non_members = members[:_MOST_ON_A_SIDE], non_members[:_MOST_ON_A_SIDE]
    side = min(resolution, LARGEST_SIDE)
    described = [_describe(picture, side) for picture in [*members, *non_members]]
    groups = [np.stack(group) for group in zip(*described, strict=True)]
    groups += _of_captions([*members, *non_members]) if captions else []
    figure = cross_validated_auc(groups, len(members))
    return T2IBlindControl(auc=figure, sets_differ=figure.low > 0.5)


def blind_control_of_records(members: Records, non_members: Records) -> BlindControl | None:
    """The records must be in an order that has nothing to do with what they show.

    A sample may differ by chance. So where it seems to, what was learnt on it is tried on the
    remaining records, and those decide if they are enough to be as sure.
    """
    if min(len(members), len(non_members)) < FOLDS:
        return None
    sample = members[:_MOST_ON_A_SIDE], non_members[:_MOST_ON_A_SIDE]
    figure = cross_validated_auc(_of_records(sample[0] + sample[1]), len(sample[0]))
    rest = members[_MOST_ON_A_SIDE:_MOST_TRIED], non_members[_MOST_ON_A_SIDE:_MOST_TRIED]
    if figure.low > 0.5 and min(map(len, rest)) >= FOLDS:
        figure = min(figure, _tried_on(rest, sample), key=lambda each: each.value - each.low)
    error = max(figure.value - figure.low, 1e-6) / stats.norm.isf(TAIL)
    chance = float(stats.norm.sf((figure.value - 0.5) / error))
    return BlindControl(auc=figure, sets_differ=chance < _LEVEL, p_value=chance)


def _tried_on(rest: tuple[Records, Records], sample: tuple[Records, Records]) -> Figure:
    groups, count = _of_records(sample[0] + sample[1] + rest[0] + rest[1]), sum(map(len, sample))
    kernel, member = _kernel(groups, count), np.arange(count) < len(sample[0])
    scores = KernelRidge(kernel="precomputed").fit(kernel[:count], member - member.mean())
    return auc(*np.split(scores.predict(kernel[count:]).round(6), [len(rest[0])]))


def unlike(records: Records, others: Records) -> Flags:
    """Which of the `records` differ from the `others` in their inputs, as a set or singly."""
    blank = [replace(r, labels=torch.zeros(len(r), dtype=torch.int64)) for r in (records, others)]
    if (control := blind_control_of_records(*blank)) and control.sets_differ:
        return np.ones(len(records), dtype=bool)
    points = np.hstack(_of_inputs(records + others[:_MOST_ON_A_SIDE]))
    radii = np.linalg.norm(StandardScaler().fit_transform(points), axis=1)
    own, usual = np.split(radii, [len(records)])
    # A like record may lie just outside the others' range, so that is widened by their spread.
    return np.asarray((own < usual.min() - usual.std()) | (own > usual.max() + usual.std()))


def cross_validated_auc(groups: Sequence[Floats], members: int) -> Figure:
    """Each group of features is pictures x features, and the first `members` rows are members."""
    kernel = _kernel(groups, count := len(groups[0]))
    folds = np.arange(count) % FOLDS
    # Column 0 holds the labels, and each further column a shuffle of them within the folds.
    labels = np.tile((np.arange(count) < members)[:, None], _SHUFFLES + 1)
    rng = np.random.default_rng(0)
    for fold in range(FOLDS):
        labels[folds == fold, 1:] = rng.permuted(labels[folds == fold, 1:], axis=0)
    predicted = _held_out(kernel, labels, folds)
    figure = auc(predicted[:members, 0], predicted[members:, 0])
    # Cross-validated scores depend on each other, so DeLong's interval alone is too narrow.
    rank_sums = (stats.rankdata(predicted, axis=0) * labels).sum(axis=0)[1:]
    reach = stats.norm.isf(TAIL) * rank_sums.std() / (members * (count - members))
    low, high = min(figure.low, figure.value - reach), max(figure.high, figure.value + reach)
    return Figure(value=figure.value, low=max(0, low), high=min(1, high))


def _kernel(groups: Sequence[Floats], count: int) -> Floats:
    """Between every record and the first `count`."""
    scaled = (StandardScaler().fit_transform(group).astype(np.float32) for group in groups)
    return np.asarray(sum(rbf_kernel(group, group[:count]) for group in scaled))


def _held_out(kernel: Floats, labels: Flags, folds: Ints) -> Floats:
    """Each fold's predictions from the others, all from one inverse of the whole kernel."""
    ridged = torch.tensor(kernel + np.eye(len(kernel)))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(ridged))
    predicted = np.zeros(labels.shape)
    for fold in range(FOLDS):
        held, kept = folds == fold, folds != fold
        centred = torch.tensor(labels[kept] - labels[kept, 0].mean())
        rows = inverse[held]
        predicted[held] = -torch.linalg.solve(rows[:, held], rows[:, kept] @ centred).numpy()
    # Rounding errors follow the rows' order, members first, and would break ties by it.
    return predicted.round(6)


def _describe(picture: Picture, side: int) -> list[Floats]:
    size = torch.tensor(picture.size).log()
    return [*looks(picture.pixels(side)), size.double().numpy()]


def _of_captions(pictures: Sequence[Picture]) -> list[Floats]:
    """A word that only one caption has says nothing of the sets."""
    texts = [(picture.caption or "").lower().split() for picture in pictures]
    uses = Counter(word for text in texts for word in set(text))
    shared = [[word for word in text if 1 < uses[word] < len(texts)] for text in texts]
    counts = [(len(text), len(each.ways)) for text, each in zip(texts, pictures, strict=True)]
    lengths = np.log1p(counts)
    return [group for group in (_topics(shared), lengths) if np.ptp(group, axis=0).max() > 1e-9]


def _topics(texts: Sequence[Sequence[object]]) -> Floats:
    """The leading directions show another topic, language or way of cleaning the text."""
    documents = [["", *map(str, text)] for text in texts]
    words = TfidfVectorizer(analyzer=list, binary=True).fit_transform(documents)
    if words.shape[1] <= _TOPICS:
        return np.asarray(words.toarray())
    return np.asarray(TruncatedSVD(_TOPICS, random_state=0).fit_transform(words))


def _of_records(records: Records) -> list[Floats]:
    groups = _of_inputs(records)
    return [*groups, _of_labels(records), *_typical_of_class(np.hstack(groups), records.labels)]


def _of_inputs(records: Records) -> list[Floats]:
    others = (each for name, each in records.fields.items() if name != MASK)
    mask, stored = records.fields.get(MASK), records.stored
    inputs = mapped(stored, lambda some: Records.unlabelled(some).inputs), *others
    return [group for each in inputs for group in _features(each, mask)]


def _typical_of_class(features: Floats, labels: torch.Tensor) -> list[Floats]:
    """How much nearer each record is to the rest of its class than to another class.

    It shows a set that was cleaned of its hard cases, which no single feature does.
    """
    if labels.ndim > 1 or len(labels.unique()) < 2:
        return []
    points = StandardScaler().fit_transform(features)
    own = np.unique(labels, return_inverse=True)[1]
    sizes, rows = np.bincount(own), np.arange(len(own))
    centres = np.stack([points[own == each].mean(axis=0) for each in range(len(sizes))])
    distances = euclidean_distances(points, centres, squared=True)
    # As if the record had no part in its own centre.
    near = distances[rows, own] * (sizes[own] / np.maximum(sizes[own] - 1, 1)) ** 2
    distances[rows, own] = np.inf
    return [(distances.min(axis=1) - near)[:, None]]


def _features(inputs: torch.Tensor, mask: torch.Tensor | None) -> list[Floats]:
    if inputs.ndim == 4 and min(inputs.shape[2:]) > 4 and inputs.is_floating_point():
        ends = np.cumsum([len(group) for group in looks(inputs[0])])
        return np.split(reduced(inputs, _looks_in_rows).numpy(), ends[:-1], axis=1)
    values = inputs.reshape(len(inputs), -1)
    if inputs.is_floating_point():
        return [values.double().numpy()]
    present = mask != 0 if mask is not None and mask.shape == values.shape else values != 0
    texts = [row[kept].tolist() for row, kept in zip(values, present, strict=True)]
    return [_topics(texts), present.sum(dim=1, keepdim=True).double().numpy()]


def _looks_in_rows(pictures: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.concatenate(looks(each)) for each in pictures]))


def _has_tags(records: Records) -> bool:
    """A language model's labels are its tokens, which are among the inputs."""
    labels, tokens = records.labels, records.stored
    if labels.is_floating_point() or labels.shape != tokens.shape:
        return False
    return bool(labels.max() < MAX_CLASSES and (labels != tokens)[labels != IGNORED].any())


def _of_labels(records: Records) -> Floats:
    labels = records.labels
    if labels.ndim == 1:
        labels = nn.functional.one_hot(labels)
    elif labels.ndim == 3 or _has_tags(records):
        areas = [(labels == each).flatten(1).sum(dim=1) for each in labels.unique()]
        labels = torch.stack(areas, dim=1)
    elif not labels.is_floating_point():
        labels = (labels != IGNORED).sum(dim=1, keepdim=True)
    return labels.double().numpy()
