"""Checks that the model does as it did in training: wrong preprocessing looks like privacy."""

import math

import numpy as np

from cia_cli.base.errors import UnfaithfulError
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.signals import outputs
from cia_cli.signals.fit import accuracy

_SLACK = 0.02
# The reported figure is from other records, about as many. This many errors cover 99.9%.
_STANDARD_ERRORS = 3.3 * math.sqrt(2)
_WHY = "A model that is fed wrongly seems to leak nothing, so no verdict is given."
_REMEDY = "Check --model and --preprocess, and the order of the columns and of the classes."


def measured(
    architecture: Architecture, model: Weights, records: Records, runtime: Runtime
) -> Figure:
    return accuracy(outputs.logits(build(architecture, model, runtime), records, runtime), records)


def require_as_stored(here: Figure, stored: Metrics) -> None:
    """On the very records that the stored figure is of."""
    if abs(here.value - stored.test_accuracy.value) > _SLACK:
        raise UnfaithfulError(
            f"The model is right on {here.value:.1%} of the test records here, and the run "
            f"recorded {stored.test_accuracy.value:.1%}. {_WHY}",
            "Name the model's code as it was when the run was trained, with --model.",
        )


def require_as_reported(here: Figure, count: int, reported: float) -> None:
    spread = max(share * (1 - share) for share in (here.value, reported))
    if abs(here.value - reported) > _SLACK + _STANDARD_ERRORS * math.sqrt(spread / count):
        raise UnfaithfulError(
            f"The model's accuracy on the non-members is {here.value:.1%} here, and the one "
            f"recorded is {reported:.1%}. {_WHY}",
            f"{_REMEDY} If these records really differ from those behind the recorded figure, "
            "give the accuracy that your own code gets on them with --accuracy.",
        )


def require_some_skill(fit: Metrics | None, members: Records) -> Metrics:
    """All that can be checked where no accuracy was recorded."""
    commonest = np.bincount(members.labels.numpy()).max() / len(members)
    if fit is None or fit.train_accuracy.low <= commonest < 1:
        found = f"is right on {fit.train_accuracy.value:.1%} of" if fit else "gives NaN on"
        raise UnfaithfulError(
            f"The model {found} its members, and naming the commonest class gives "
            f"{commonest:.1%}. {_WHY}",
            f"{_REMEDY} If it really is that weak, give its accuracy on the non-members with "
            "--accuracy.",
        )
    return fit


def members_fit_worse(fit: Metrics, insisted: bool) -> str | None:
    """A model does no worse on what trained it. If the user has `insisted`, that is a warning."""
    if fit.train_accuracy.high + _SLACK >= fit.test_accuracy.low:
        return None
    found = (
        f"The model is right on {fit.train_accuracy.value:.1%} of its members and on "
        f"{fit.test_accuracy.value:.1%} of the non-members."
    )
    if insisted:
        return f"{found} If the members are not as it saw them, these figures are too low."
    raise UnfaithfulError(
        f"{found} {_WHY}",
        "Check that the two sets are not swapped, and have the same columns and units. If the "
        "members really are harder, give the accuracy on the non-members with --accuracy.",
    )
