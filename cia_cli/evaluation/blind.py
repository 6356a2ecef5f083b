"""The blind control: can members be told from non-members without the model?

Kernel ridge regression, cross-validated: on the colour, layout, sharpness and size of pictures, on
the words of texts, and on numbers as they are. Its predictions are linear in the labels, so the
same fit serves a thousand shuffles of them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.base.arrays import Floats
from cia_cli.core.records import Records
from cia_cli.diffusion.pictures import Picture
from cia_cli.schema.documents.audit import BlindControl
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.t2i import T2IBlindControl
from cia_cli.stats.intervals import TAIL, auc

FOLDS = 5
_SHUFFLES = 1000
# The kernel is pictures x pictures. This many already show a gap of 0.03 in AUC.
_MOST_ON_A_SIDE = 1000
_LARGEST_SIDE = 256
_WORD_BINS = 256


def blind_control(
    members: Sequence[Picture], non_members: Sequence[Picture], resolution: int
) -> T2IBlindControl:
    if min(len(members), len(non_members)) < FOLDS:
        return T2IBlindControl(auc=None, sets_differ=None)
    members, non_members = members[:_MOST_ON_A_SIDE], non_members[:_MOST_ON_A_SIDE]
    side = min(resolution, _LARGEST_SIDE)
    described = [_describe(picture, side) for picture in [*members, *non_members]]
    groups = [np.stack(group) for group in zip(*described, strict=True)]
    figure = cross_validated_auc(groups, len(members))
    return T2IBlindControl(auc=figure, sets_differ=figure.low > 0.5)


def blind_control_of_records(members: Records, non_members: Records) -> BlindControl | None:
    """The records must be in an order that has nothing to do with what they show."""
    if min(len(members), len(non_members)) < FOLDS:
        return None
    members = members[:_MOST_ON_A_SIDE]
    records = members + non_members[:_MOST_ON_A_SIDE]
    labels = records.labels if records.labels.ndim > 1 else nn.functional.one_hot(records.labels)
    others = [t.reshape(len(t), -1).double().numpy() for t in (labels, *records.fields.values())]
    figure = cross_validated_auc([*_features(records), *others], len(members))
    return BlindControl(auc=figure, sets_differ=figure.low > 0.5)


def cross_validated_auc(groups: Sequence[Floats], members: int) -> Figure:
    """Each group of features is pictures x features, and the first `members` rows are members."""
    kernel = np.sum([rbf_kernel(StandardScaler().fit_transform(group)) for group in groups], axis=0)
    count = len(groups[0])
    folds = np.arange(count) % FOLDS
    # Column 0 holds the labels, and each further column a shuffle of them within the folds.
    labels = np.tile((np.arange(count) < members)[:, None], _SHUFFLES + 1)
    rng = np.random.default_rng(0)
    for fold in range(FOLDS):
        labels[folds == fold, 1:] = rng.permuted(labels[folds == fold, 1:], axis=0)
    predicted = np.zeros(labels.shape)
    for fold in range(FOLDS):
        held, kept = folds == fold, folds != fold
        centred = labels[kept] - labels[kept].mean(axis=0)
        weights = np.linalg.solve(kernel[kept][:, kept] + np.eye(kept.sum()), centred)
        predicted[held] = kernel[held][:, kept] @ weights
    figure = auc(predicted[:members, 0], predicted[members:, 0])
    # Cross-validated scores depend on each other, so DeLong's interval alone is too narrow.
    rank_sums = (stats.rankdata(predicted, axis=0) * labels).sum(axis=0)[1:]
    reach = stats.norm.isf(TAIL) * rank_sums.std() / (members * (count - members))
    return Figure(
        value=figure.value,
        low=max(0, min(figure.low, figure.value - reach)),
        high=min(1, max(figure.high, figure.value + reach)),
    )


def _describe(picture: Picture, side: int) -> list[Floats]:
    size = torch.tensor(picture.size).log()
    return [*_looks(picture.pixels(side)), size.double().numpy()]


def _features(records: Records) -> list[Floats]:
    inputs = records.inputs
    if inputs.ndim == 4 and min(inputs.shape[2:]) > 4:
        return [np.stack(group) for group in zip(*map(_looks, inputs), strict=True)]
    if inputs.is_floating_point():
        return [inputs.flatten(1).double().numpy()]
    words = inputs.flatten(1)
    counts = torch.zeros(len(words), _WORD_BINS).scatter_(1, words % _WORD_BINS, 1.0)
    return [counts.double().numpy(), (words != 0).sum(dim=1, keepdim=True).double().numpy()]


def _looks(pixels: torch.Tensor) -> list[Floats]:
    chroma = pixels.amax(dim=0) - pixels.amin(dim=0)
    colour = torch.cat([pixels.mean(dim=(1, 2)), pixels.std(dim=(1, 2)), chroma.mean()[None]])
    edges = torch.stack([pixels.diff(n, dim).abs().mean() for n in (1, 2, 4) for dim in (1, 2)])
    logs = (edges + 1e-4).log()
    # Ratios of fine to coarse detail show blur, noise and compression, whatever the subject.
    sharpness = logs[2:] - logs[:-2]
    layout = adaptive_avg_pool2d(pixels, 4).flatten()
    return [group.double().numpy() for group in (colour, logs, sharpness, layout)]
