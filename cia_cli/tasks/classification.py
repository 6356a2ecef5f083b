"""One class for each record, under cross-entropy. The outputs are logits."""

import torch
from torch import Tensor, nn

from cia_cli.core.task import Task
from cia_cli.schema.documents.base import Figure
from cia_cli.stats.intervals import proportion


class Classification(Task):
    labels = "class"
    quality_name = "accuracy"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def precise_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -nn.functional.logsigmoid(self.margins(outputs, labels))

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """log p(label) - log(1 - p(label)), which never rounds to a tie."""
        column = labels.unsqueeze(1)
        others = outputs.scatter(1, column, -torch.inf).logsumexp(dim=1)
        return outputs.gather(1, column).squeeze(1) - others

    def loss_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The softmax minus the one-hot label."""
        column = labels.unsqueeze(1)
        others = outputs.softmax(dim=1).scatter(1, column, 0)
        # p(label) - 1 would round to 0 on the records that the model knows best.
        return others.scatter(1, column, -others.sum(dim=1, keepdim=True))

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        return self.measure(outputs, labels).value

    def measure(self, outputs: Tensor, labels: Tensor) -> Figure:
        return proportion(int((outputs.argmax(dim=1) == labels).sum()), len(labels))

    def baseline(self, labels: Tensor) -> float:
        return int(labels.bincount().max()) / len(labels)
