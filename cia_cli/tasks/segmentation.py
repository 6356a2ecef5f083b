"""A class for each pixel. A record's loss is the mean cross-entropy of its labelled pixels."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from cia_cli.base.arrays import Ints
from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.records import IGNORED, Records
from cia_cli.core.task import Task, called
from cia_cli.schema.metrics import OF_PIXELS
from cia_cli.schema.specs import LabelForm
from cia_cli.stats.quality import ratios
from cia_cli.tasks.metrics import log_loss, share_of

_LEAST_LOSS, _AT_ONCE = 1e-12, 2**24


class Segmentation(Task):
    """Logits would take megabytes a record, so the outputs are a summary of them.

    That is the logarithm of the loss, then for each class the pixels in the overlap of prediction
    and truth, and then those in their union.
    """

    labels: ClassVar[LabelForm] = "pixels"
    quality_name = "mean IoU"
    metrics = OF_PIXELS

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        logits, labels = called(network, batch).float(), batch.labels.long()
        if logits.ndim != 4:
            raise ValueError(f"it gave shape {tuple(logits.shape)}, not a map of each class")
        if logits.shape[2:] != labels.shape[1:]:
            logits = nn.functional.interpolate(logits, labels.shape[1:], mode="bilinear")
        each = nn.functional.cross_entropy(logits, labels, reduction="none")
        loss = each.sum(dim=(1, 2)) / (labels != IGNORED).sum(dim=(1, 2)).clamp_min(1)
        said, classes = logits.argmax(dim=1).where(labels != IGNORED, IGNORED), logits.shape[1]
        overlap = _areas(said.where(said == labels, IGNORED), classes)
        union = _areas(said, classes) + _areas(labels, classes) - overlap
        return torch.cat([(loss + _LEAST_LOSS).log()[:, None], overlap, union], dim=1)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs[:, 0].exp()

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        overlap, union = outputs[:, 1:].sum(dim=0).chunk(2)
        return float((overlap / union).nanmean())

    def figures(self, held: HeldOut) -> Figures:
        overlap, union = (each.numpy() for each in held.outputs[:, 1:].chunk(2, dim=1))
        by_class = ratios(overlap, union, held.groups)
        # A wrong pixel lies in two classes' unions, and a right one in one union and its overlap.
        pixels = (overlap + union).sum(axis=1) / 2
        return log_loss(self, held) | {
            "mean_iou": by_class.mean(),
            "mean_dice": by_class.as_f1().mean(),
            "pixel_accuracy": share_of(overlap.sum(axis=1), pixels, held.groups),
        }

    def baseline(self, labels: Tensor) -> float:
        areas = _areas(labels).sum(dim=0)
        return float(areas.max() / areas.sum() / areas.count_nonzero())

    def blank_loss(self, labels: Tensor, outputs: int) -> float:
        return math.log(outputs)

    def groups(self, labels: Tensor, among: Tensor) -> Ints:
        """The rarest class that a picture shows."""
        classes = int(max(labels.max(), among.max())) + 1
        counts = (_areas(among, classes) > 0).sum(dim=0)
        # Of classes that are equally common, the first is likelier to be the background.
        counts = counts - torch.arange(classes) / classes
        return torch.where(_areas(labels, classes) > 0, counts, torch.inf).argmin(dim=1).numpy()


def _areas(maps: Tensor, classes: int | None = None) -> Tensor:
    """Records x classes: the number of pixels."""
    bins = (classes or int(maps.max()) + 1) + 1

    def counted(some: Tensor) -> Tensor:
        places = some.flatten(1).long().clamp(-1, bins - 1) + 1
        counts = torch.zeros(len(some), bins + 1, dtype=torch.int32, device=some.device)
        return counts.scatter_add_(1, places, counts.new_ones(1, 1).expand_as(places))[:, 1:bins]

    return torch.cat(list(map(counted, maps.split(max(_AT_ONCE // maps[0].numel(), 1))))).float()
