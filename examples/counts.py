"""A new task in one file: Poisson regression, for an outcome such as the number of visits.

cia audit --data visits.csv --label visits --task examples/counts.py:Poisson

Counts in the hundreds make SGD diverge. For those, add --set training.optimiser=adam.
"""

import torch

from cia_cli.plugin import Task


class Poisson(Task):
    """The model's output is the logarithm of the expected count."""

    labels = "numbers"
    quality_name = "deviance explained"

    def losses(self, outputs, labels):
        # Half the deviance: the negative log-likelihood, less the lowest that it could be.
        at_best = labels - torch.xlogy(labels, labels)
        return (outputs.exp() - labels * outputs - at_best).sum(dim=1)

    def quality(self, outputs, labels):
        one_answer = labels.mean(dim=0).log().expand_as(outputs)
        return 1 - float(self.losses(outputs, labels).sum() / self.losses(one_answer, labels).sum())
