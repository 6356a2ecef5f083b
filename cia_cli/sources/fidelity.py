"""Checks that the model does as it did in training: wrong preprocessing looks like privacy."""

import math

from cia_cli.base.errors import UnfaithfulError
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.federation.caveats import guessing
from cia_cli.models.architecture import build
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_of

_SLACK = 0.02
# The reported figure is from other records, about as many. This many errors cover 99.9%.
_STANDARD_ERRORS = 3.3 * math.sqrt(2)
_WHY = "A model that is fed wrongly seems to leak nothing, so no verdict is given."
_REMEDY = "Check --model and --preprocess, the order of the columns and classes, and the units."


def measured(
    architecture: Architecture, model: Weights, records: Records, runtime: Runtime
) -> Figure:
    network = build(architecture, model, runtime)
    return task_of(network).measure(outputs.logits(network, records, runtime), records.labels)


def require_as_stored(task: Task, here: Figure, stored: Metrics) -> None:
    """On the very records that the stored figure is of."""
    if abs(here.value - stored.test_accuracy.value) > _SLACK:
        raise UnfaithfulError(
            f"The model {_does(task, here)} the test records here, and the run "
            f"recorded {stored.test_accuracy.value:.1%}. {_WHY}",
            "Name the model's code as it was when the run was trained, with --model.",
        )


def require_as_reported(task: Task, here: Figure, count: int, reported: float) -> None:
    name, error = task.quality_name, (here.high - here.low) / 4
    if name == "accuracy":
        error = math.sqrt(
            max(0, *(share * (1 - share) for share in (here.value, reported))) / count
        )
    if abs(here.value - reported) > _SLACK + _STANDARD_ERRORS * error:
        raise UnfaithfulError(
            f"The model's {name} on the non-members is {here.value:.1%} here, and the one "
            f"recorded is {reported:.1%}. {_WHY}",
            f"{_REMEDY} If these records really differ from those behind the recorded figure, "
            f"give the {name} that your own code gets on them with --accuracy.",
        )


def require_some_skill(task: Task, fit: Metrics | None, members: Records) -> Metrics:
    """All that can be checked where no accuracy was recorded."""
    baseline = task.baseline(members.labels)
    if fit is None or fit.train_accuracy.low <= baseline < 1:
        found = _does(task, fit.train_accuracy) if fit else "gives NaN on"
        raise UnfaithfulError(
            f"The model {found} its members, and {guessing(task)} gives {baseline:.1%}. {_WHY}",
            f"{_REMEDY} If it really is that weak, give its {task.quality_name} on the "
            "non-members with --accuracy.",
        )
    return fit


def members_fit_worse(task: Task, fit: Metrics, insisted: bool) -> str | None:
    """A model does no worse on what trained it. If the user has `insisted`, that is a warning."""
    if fit.train_accuracy.high + _SLACK >= fit.test_accuracy.low:
        return None
    found = (
        f"The model {_does(task, fit.train_accuracy)} its members, and "
        f"{_does(task, fit.test_accuracy)} the non-members."
    )
    if insisted:
        return f"{found} If the members are not as it saw them, these figures are too low."
    raise UnfaithfulError(
        f"{found} {_WHY}",
        "Check that the two sets are not swapped, and have the same columns and units. If the "
        f"members really are harder, give the {task.quality_name} on the non-members with "
        "--accuracy.",
    )


def _does(task: Task, figure: Figure) -> str:
    if task.quality_name == "accuracy":
        return f"is right on {figure.value:.1%} of"
    return f"reaches {figure.value:.1%} {task.quality_name} on"
