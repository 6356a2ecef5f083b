"""Checks that the model does as it did in training: wrong preprocessing looks like privacy."""

import math
from collections.abc import Iterator

from cia_cli.base.errors import UnfaithfulError
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.data.dataset import Dataset
from cia_cli.models.architecture import build
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_of

_SLACK = 0.02
# A recorded figure is from other records, about as many. These cover 95% and 99.9% of such gaps.
_USUAL_ERRORS, _MOST_ERRORS = 2 * math.sqrt(2), 3.3 * math.sqrt(2)
# Another machine's rounding can change the answer on a few records.
_NEARLY_EQUAL = 0.002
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


def as_reported(
    task: Task, here: Figure, records: Records, reported: float, on_these: bool
) -> Premise:
    """A `reported` figure that is `on_these` very records must agree to its last digit."""
    name, error, gap = task.quality_name, (here.high - here.low) / 4, abs(here.value - reported)
    if task.measures_accuracy:
        variance = max(0, *(share * (1 - share) for share in (here.value, reported)))
        error = math.sqrt(variance / len(records))
    found = f"model's {name} on the non-members is {here.value:.1%} here"
    exactly = f"give the {name} that your own code gets on them with --accuracy."
    if gap > _SLACK + _MOST_ERRORS * error:
        raise UnfaithfulError(
            f"The {found}, and the one recorded is {reported:.1%}. {_WHY}",
            f"{_REMEDY} If these records really differ from those behind the recorded figure, "
            f"{exactly}",
        )
    last_digit = 0.01 if round(reported, 2) == reported else 0.001
    allowed = last_digit / 2 + _NEARLY_EQUAL if on_these else _SLACK / 2 + _USUAL_ERRORS * error
    cause = f"the {found}, and {reported:.1%} was {'stated' if on_these else 'recorded'}"
    if gap > allowed:
        remedy = f"{_REMEDY} If that figure is from other records than the non-members, {exactly}"
        return Premise.of("model", "open", cause, remedy)
    if here.value <= task.baseline(records.labels):
        return Premise.of("model", "open", f"{cause}, which {task.form.guessing} gives too")
    return Premise.of("model", "shown", cause)


def unchecked(task: Task, fit: Metrics) -> Premise:
    name, value = task.quality_name, fit.test_accuracy.value
    return Premise.of(
        "model",
        "open",
        f"no {name} was recorded to compare with, and here it is {value:.1%} on the non-members",
        "If yours differs, the model is fed wrongly here. Give the one that your own code gets on "
        "those records with --accuracy.",
    )


def require_some_skill(task: Task, fit: Metrics | None, members: Records) -> Metrics:
    """All that can be checked where no accuracy was recorded."""
    baseline = task.baseline(members.labels)
    if fit is None or fit.train_accuracy.low <= baseline < 1:
        found = _does(task, fit.train_accuracy) if fit else "gives NaN on"
        raise UnfaithfulError(
            f"The model {found} its members, and {task.form.guessing} gives {baseline:.1%}. {_WHY}",
            f"{_REMEDY} If it really is that weak, give its {task.quality_name} on the "
            "non-members with --accuracy.",
        )
    return fit


def members_fit_worse(
    task: Task, fit: Metrics, dataset: Dataset, insisted: bool
) -> Iterator[Premise]:
    """A model does no worse on what trained it. The audit goes on only if the user `insisted`."""
    members, others, groups = fit.train_accuracy, fit.test_accuracy, dataset.groups
    # The intervals are by rows. At the worst, a group's rows are worth no more than one.
    stretch = 1 if groups is None else math.sqrt(len(groups) / len(set(groups)))
    reach = stretch * (members.high - members.value + others.value - others.low)
    if others.value - members.value <= reach + _SLACK:
        return
    found = f"model {_does(task, members)} its members, and {_does(task, others)} the non-members"
    remedy = "Check that the two sets are not swapped, and have the same columns and units."
    if not insisted:
        raise UnfaithfulError(
            f"The {found}. {_WHY}",
            f"{remedy} If the members really are harder, give the {task.quality_name} on the "
            "non-members with --accuracy.",
        )
    yield Premise.of("members", "failed", f"the {found}", remedy)


def _does(task: Task, figure: Figure) -> str:
    if task.measures_accuracy:
        return f"is right on {figure.value:.1%} of"
    return f"reaches {figure.value:.1%} {task.quality_name} on"
