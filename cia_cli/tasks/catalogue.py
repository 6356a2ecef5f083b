"""Finds a task by its name, or in the user's code."""

from typing import cast

from torch import nn

from cia_cli.base.errors import unknown_name
from cia_cli.base.references import is_reference, load_reference, users_code
from cia_cli.core.task import FORMS, Task
from cia_cli.models.architecture import TASK_TAG
from cia_cli.tasks.encoder_decoder import EncoderDecoder
from cia_cli.tasks.language_model import LanguageModel
from cia_cli.tasks.masked import MaskedLanguageModel
from cia_cli.tasks.plain import Classification, MultiLabel, Regression
from cia_cli.tasks.segmentation import Segmentation
from cia_cli.tasks.tagging import TokenClassification

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "multi-label": MultiLabel(),
    "regression": Regression(),
    "language-model": LanguageModel(),
    "segmentation": Segmentation(),
    "encoder-decoder": EncoderDecoder(),
    "masked-language-model": MaskedLanguageModel(),
    "token-classification": TokenClassification(),
}


def task_named(name: str | None) -> Task:
    name = name or "classification"
    if name in TASKS:
        return TASKS[name]
    if not is_reference(name):
        raise unknown_name("task", name, TASKS, "Or give path.py:name.")
    found = load_reference(name, "--task")
    with users_code(f"Making the task {name}", "Name a subclass of cia_cli.plugin.Task."):
        if not isinstance(task := found() if isinstance(found, type) else found, Task):
            raise TypeError(f"it is {type(task).__name__}")
        if task.labels not in FORMS:
            raise ValueError(f"its labels are not among {tuple(FORMS)}")
        if not all(metric.code for metric in task.more_metrics):
            raise ValueError("one of its more_metrics has no code")
        if len({metric.name for metric in task.metrics}) < len(task.metrics):
            raise ValueError("two of its metrics have one name")
    return task


def task_of(network: nn.Module) -> Task:
    """That for which `build` made it. Any other network is taken for a classifier."""
    tags = vars(network)
    if not isinstance(tags.get(TASK_TAG), Task):
        tags[TASK_TAG] = task_named(tags.get(TASK_TAG))
    return cast(Task, tags[TASK_TAG])
