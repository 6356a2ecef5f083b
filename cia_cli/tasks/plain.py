"""The tasks in which the model gives one row of outputs for a whole record."""

import torch
from torch import Tensor, nn

from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.task import Task
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.metrics import OF_CLASSES, OF_FLAGS, OF_NUMBERS
from cia_cli.stats.intervals import proportion
from cia_cli.tasks.metrics import log_loss, of_classes, of_flags, of_numbers


class Classification(Task):
    """One class for each record, under cross-entropy. The outputs are logits."""

    labels = "class"
    quality_name = "accuracy"
    metrics = OF_CLASSES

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

    def figures(self, held: HeldOut) -> Figures:
        return of_classes(held) | log_loss(self, held)

    def baseline(self, labels: Tensor) -> float:
        return int(labels.bincount().max()) / len(labels)


class MultiLabel(Task):
    """Any number of labels for each record, under binary cross-entropy. The outputs are logits."""

    labels = "flags"
    quality_name = "micro-F1"
    metrics = OF_FLAGS

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.softplus((1 - 2 * labels) * outputs).mean(dim=1)

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The logit of the probability that every flag is right."""
        total = self.precise_losses(outputs, labels) * labels.shape[1]
        return -total - torch.log(-torch.expm1(-total.clamp_min(torch.finfo(total.dtype).tiny)))

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        said, true = outputs > 0, labels > 0
        return 2 * int((said & true).sum()) / max(int(said.sum() + true.sum()), 1)

    def figures(self, held: HeldOut) -> Figures:
        return of_flags(held) | log_loss(self, held)

    def baseline(self, labels: Tensor) -> float:
        """Always naming the few commonest labels."""
        hits = labels.sum(dim=0).sort(descending=True).values.cumsum(dim=0)
        said = len(labels) * torch.arange(1, len(hits) + 1)
        return float((2 * hits / (said + labels.sum())).max())


class Regression(Task):
    """One or more numbers for each record, under the mean squared error."""

    standardised = True
    quality_name = "R²"
    metrics = OF_NUMBERS

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().mean(dim=1)

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        """The share of the variance that is explained, averaged over the outputs."""
        unexplained = (outputs - labels).square().mean(dim=0) / labels.var(dim=0, correction=0)
        return 1 - float(unexplained.mean())

    def figures(self, held: HeldOut) -> Figures:
        return of_numbers(held)
