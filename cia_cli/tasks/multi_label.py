"""Any number of labels for each record, under binary cross-entropy. The outputs are logits."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from cia_cli.core.task import Task


class MultiLabel(Task):
    labels = "flags"
    quality_name = "micro-F1"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return softplus((1 - 2 * labels) * outputs).mean(dim=1)

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The logit of the probability that every flag is right."""
        total = self.precise_losses(outputs, labels) * labels.shape[1]
        return -total - torch.log(-torch.expm1(-total.clamp_min(torch.finfo(total.dtype).tiny)))

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        said, true = outputs > 0, labels > 0
        return 2 * int((said & true).sum()) / max(int(said.sum() + true.sum()), 1)

    def baseline(self, labels: Tensor) -> float:
        """Always naming the few commonest labels."""
        hits = labels.sum(dim=0).sort(descending=True).values.cumsum(dim=0)
        said = len(labels) * torch.arange(1, len(hits) + 1)
        return float((2 * hits / (said + labels.sum())).max())
