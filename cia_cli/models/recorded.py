"""Fits weights that were recorded elsewhere to the model that the user names."""

from collections.abc import Sequence

import pyarrow as pa

from cia_cli.base.errors import InputError
from cia_cli.core.stream import Round
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.data.labels import classes_of
from cia_cli.data.table import Table
from cia_cli.models.architecture import as_in, choose_architecture, skeleton
from cia_cli.models.conforming import model_names
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import DataOptions, Profile

_UNLIKELY_COUNT = 1009
_ROUNDING = 1e-5


def recorded_architecture(
    profile: Profile, task: Task, shape: tuple[int, ...], weights: Weights, base: Weights
) -> Architecture:
    """If the model has to be told its number of classes, that is read off the weights.

    A frozen head may be in the `base` alone.
    """
    if profile.model.name == "auto":
        raise InputError(
            "The run holds weights, and does not say what model they belong to.",
            "Name it with --model package.module:factory, path.py:factory or a torchvision name.",
        )
    trial = as_in(profile, task, choose_architecture(profile.model.name, shape, _UNLIKELY_COUNT))
    wanted = skeleton(trial).state_dict()
    given = {
        name: tensors[own]
        for tensors in (base, weights)
        for own, name in model_names(tensors, skeleton(trial), _UNLIKELY_COUNT).items()
    }
    counts = (
        len(given[name])
        for name, tensor in wanted.items()
        if tensor.shape[:1] == (_UNLIKELY_COUNT,) and name in given
    )
    return trial.model_copy(update={"classes": next(counts, 2)})


def recorded_classes(labels: Table, options: DataOptions, outputs: int) -> tuple[str, ...]:
    """In the order of the model's outputs. Some may be missing from one site's records."""
    classes, column = classes_of(labels, options), labels.column(options.label)
    places = tuple(map(str, range(outputs)))
    are_numbers = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    are_places = {name.removesuffix(".0") for name in classes} <= set(places)
    if are_places and not options.classes and (are_numbers or len(classes) < outputs):
        return places
    if len(classes) != outputs:
        raise InputError(
            f"The model answers with {outputs} classes, and the records have {len(classes)}.",
            "Check --label and --task, or list the model's classes in order: "
            """--set 'data.classes=["a", "b"]'.""",
        )
    return classes


def require_frozen(architecture: Architecture, rounds: Sequence[Round]) -> None:
    """Attacks pass over what is said to be frozen, so a wrong word would hide a leak."""
    if not architecture.train_only:
        return
    first, last = rounds[0].start(), rounds[-1].result()
    for name in Layout.of(architecture).frozen:
        if (last[name] - first[name]).norm() > _ROUNDING * first[name].norm():
            raise InputError(
                f"training.train_only leaves out {name}, and the recording shows that it changed.",
                "Name all that trained, or leave that setting out: --set 'training.train_only=[]'.",
            )
