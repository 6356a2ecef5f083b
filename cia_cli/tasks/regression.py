"""One or more numbers for each record, under the mean squared error."""

from torch import Tensor

from cia_cli.core.task import Task


class Regression(Task):
    standardised = True
    quality_name = "R²"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().mean(dim=1)

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        """The share of the variance that is explained, averaged over the outputs."""
        unexplained = (outputs - labels).square().mean(dim=0) / labels.var(dim=0, correction=0)
        return 1 - float(unexplained.mean())
