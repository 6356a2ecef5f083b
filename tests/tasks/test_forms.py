"""A task that states only the form of its labels gets the traits and the groups of that form."""

from typing import get_args

import pytest
import torch

from cia_cli.core.task import FORMS
from cia_cli.plugin import Task
from cia_cli.schema.specs import LabelForm
from cia_cli.tasks.catalogue import TASKS


def test_every_form_has_traits():
    assert tuple(FORMS) == get_args(LabelForm)


def test_only_classification_measures_accuracy():
    assert [name for name, task in TASKS.items() if task.measures_accuracy] == ["classification"]


@pytest.mark.parametrize(
    ("form", "labels", "groups"),
    [
        ("class", [1, 0, 1], ["b", "a", "b"]),
        ("flags", [[1, 1], [1, 0], [0, 0]], ["b", "a", "no label"]),
        ("numbers", [[0], [1], [9]], ["lowest quarter", "second quarter", "highest quarter"]),
    ],
)
def test_a_users_task_is_grouped_by_its_form(form, labels, groups):
    task = type("Own", (Task,), {"labels": form, "losses": None, "quality": None})()
    labels = torch.tensor(labels)
    names = task.group_names(("a", "b"))
    assert [names[each] for each in task.groups(labels, labels)] == groups
