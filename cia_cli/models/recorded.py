"""Fits weights that were recorded elsewhere to the model that the user names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.errors import InputError, listed
from cia_cli.base.hub import Parts
from cia_cli.base.runtime import Runtime
from cia_cli.core.stream import Loader, Round, Update
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights, half_type, padded, unchanged
from cia_cli.data.labels import classes_of, plain_label
from cia_cli.data.table import Table
from cia_cli.models.adapters import as_loaded, outputs_in
from cia_cli.models.architecture import as_in, choose_architecture, initial_weights, skeleton
from cia_cli.models.layout import Layout
from cia_cli.models.names import UNUSED, every_tensor, is_list, matched, model_names
from cia_cli.models.pretrained import parts_of
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import DataOptions, Profile

_UNLIKELY_COUNT = 1009
_FROZEN_ROUNDING, _BASE_ROUNDING = 1e-5, 1e-4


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
    if trial.saved:
        in_adapter = outputs_in(weights) if trial.has_adapter else None
        classes = in_adapter or parts_of(trial).load("AutoConfig").num_labels
        return trial.model_copy(update={"classes": classes})
    network, given = skeleton(trial), Weights()
    for tensors in (base, weights):
        names = model_names(tensors, network, _UNLIKELY_COUNT)
        given |= {name: tensors[own] for own, name in names.items()}
    heads = (n for n, each in network.state_dict().items() if each.shape[:1] == (_UNLIKELY_COUNT,))
    counts = (len(given[name]) for name in heads if name in given)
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


def classes_as_saved(labels: Table, options: DataOptions, parts: Parts) -> list[str]:
    """The config's names in the records' spelling. Empty if the records do not use them."""
    if options.label not in labels.names:
        return []
    names, cells = parts.classes, labels.column(options.label)
    cells = pc.list_flatten(cells) if pa.types.is_list(cells.type) else cells
    used = {plain_label(str(each)) for each in cells.drop_null().to_pylist()}
    spelt = {each.casefold(): each for each in used}
    names = [name if name in used else spelt.get(name.casefold(), name) for name in names]
    if all(map(str.isdecimal, used)):
        return names if used <= {*names} else []
    # A cell may list several labels.
    words = {word.strip(" []'\"") for each in used for word in re.split("[,;|]", each)}
    return names if (used | words) & {*names} else []


def require_frozen(architecture: Architecture, rounds: Sequence[Round]) -> None:
    """Attacks pass over what is said to be frozen, so a wrong word would hide a leak."""
    if not architecture.train_only:
        return
    first, last = rounds[0].start(), rounds[-1].result()
    for name in Layout.of(architecture).frozen:
        if (last[name] - first[name]).norm() > _FROZEN_ROUNDING * first[name].norm():
            raise InputError(
                f"training.train_only leaves out {name}, and the recording shows that it changed.",
                "Name all that trained, or leave that setting out: --set 'training.train_only=[]'.",
            )


class Conformed:
    """Recorded rounds as whole models, with the names and types of the one that is audited.

    An update or a result gets what it lacks from its round's start, and that from the first.
    What the first lacks too is `unsent`, and comes from the user's `base` or from the model.
    So does a site with a lower rank or width, for the rows and columns that it lacks. Gradients
    and differences have zeros there, and keep to the tensors that they have.
    """

    def __init__(self, rounds: Sequence[Round], architecture: Architecture, base: Weights) -> None:
        self._architecture, self._network = architecture, skeleton(architecture)
        self._types = {name: each.dtype for name, each in self._network.state_dict().items()}
        # Under --lora-rank the base is no part of the weights, though a recording may hold it.
        self._fixed = {n: t for n, t in every_tensor(self._network).items() if n not in self._types}
        self._aliases = Layout.of(architecture).aliases
        self._known: dict[object, dict[str, str]] = {}
        self._first: Weights = {}
        self._require_same_base(as_loaded(self._network, rounds[-1].result()))
        first = self._named(rounds[0].start())
        self.unsent = [name for name in self._types if name not in first]
        if self.unsent:
            first |= _unsent_tensors(architecture, self.unsent, base)
        self._first = first
        self._names_in = cache(lambda round: self._names(round.start()))
        self._latest_start = lru_cache(maxsize=1)(self._start)
        self.rounds = tuple(map(self._round, rounds))

    def _round(self, round: Round) -> Round:
        updates = tuple(self._conformed(round, update) for update in round.updates)
        start, result = partial(self._start, round), partial(self._result, round, round.result)
        mean = partial(self._result, round, round.mean) if round.mean else None
        return replace(round, start=start, result=result, updates=updates, mean=mean)

    def _start(self, round: Round) -> Weights:
        return self._first | self._named(round.start())

    def _result(self, round: Round, load: Loader) -> Weights:
        return self._filled(round, self._named(load()))

    def _conformed(self, round: Round, update: Update) -> Update:
        part = update.submodel
        part = part and replace(part, entries=partial(self._padded, round, part.entries))
        return replace(update, load=partial(self._update, round, update), submodel=part)

    def _update(self, round: Round, update: Update) -> Weights:
        sent = self._padded(round, update.load)
        if update.kind != "weights":
            return sent
        for name, tensor in sent.items():
            if half := half_type(tensor):
                # Against an exact start, the start's own rounding would pass for a change.
                start = self._latest_start(round)[name]
                sent[name] = tensor + (start - start.to(half).to(start.dtype)).nan_to_num()
            if update.submodel:
                sent[name] = sent[name].where(tensor != 0, self._latest_start(round)[name])
        return self._filled(round, sent)

    def _padded(self, round: Round, load: Loader) -> Weights:
        sent = load()
        # The recorder keeps only the tensors that change, under the names that the start has.
        by_place = all(name.isdecimal() for name in sent) and is_list(sent)
        sent = self._named(sent, self._names_in(round) if by_place else None)
        return {name: padded(each, self._first[name]) for name, each in sent.items()}

    def _filled(self, round: Round, weights: Weights) -> Weights:
        return weights if len(weights) == len(self._types) else self._latest_start(round) | weights

    def _names(self, weights: Weights) -> dict[str, str]:
        key = frozenset((name, tensor.shape) for name, tensor in weights.items())
        if key not in self._known:
            names = model_names(weights, self._network)
            known = self._types.keys() | self._fixed
            if unknown := sorted(n for n in names.values() if n not in known and UNUSED not in n):
                raise InputError(
                    f"The weights do not fit the model {self._architecture.name}: it has no "
                    f"{listed(unknown, 4)}.",
                    "Name the model that was trained with --model, and an adapter on a model from "
                    "the hub with --lora-rank and --set model.lora.targets.",
                )
            self._known[key] = names
        return self._known[key]

    def _named(self, weights: Weights, names: dict[str, str] | None = None) -> Weights:
        weights = as_loaded(self._network, weights)
        names = names or self._names(weights)
        # Server optimisers may give float64, and a mean makes a fraction of a count.
        named = {names[own]: each for own, each in weights.items() if names[own] in self._types}
        named = {name: each.to(self._types[name]) for name, each in named.items()}
        for name in set(self._aliases.values()):
            tied = [name, *(alias for alias, first in self._aliases.items() if first == name)]
            if kept := [named[each] for each in tied if each in named]:
                named |= dict.fromkeys(tied, self._newest(name, kept))
        return named

    def _require_same_base(self, weights: Weights) -> None:
        for own, name in self._names(weights).items():
            if (fixed := self._fixed.get(name)) is None:
                continue
            given = weights[own]
            fixed = fixed.to(half_type(given) or given.dtype).to(given.dtype)
            if given.shape != fixed.shape or not torch.allclose(given, fixed, _BASE_ROUNDING, 1e-7):
                raise InputError(
                    f"The recording's {name} is not that of {self._architecture.name}.",
                    "Name the base that was trained on with --model. If that layer trained too, "
                    "add it to model.lora.also_train.",
                )

    def _newest(self, name: str, versions: list[torch.Tensor]) -> torch.Tensor:
        """A tied tensor may be sent under one of its names, and keep its first value elsewhere."""
        first = self._first.get(name)
        return next((t for t in versions if first is None or not t.equal(first)), versions[0])


def _unsent_tensors(architecture: Architecture, names: Collection[str], base: Weights) -> Weights:
    """What a recording lacks, such as the frozen base under an adapter.

    It comes from the user's `base` file, or else from the model, if it is made the same each time.
    On a base that is drawn anew the attacks would find nothing, which would look like privacy.
    """
    wanted = skeleton(architecture).state_dict()
    found = {name: base[own] for own, name in matched(base, wanted).items() if name in names}
    if base and not found:
        raise InputError(
            "model.base has none of the tensors that the recording lacks.",
            "Give the weights of the whole model as its training began, or leave it out.",
        )
    if rest := [name for name in names if name not in found]:
        cpu = Runtime(torch.device("cpu"), batch_size=1)
        first, second = (initial_weights(architecture, seed, cpu) for seed in (0, 1))
        same = unchanged({name: first[name] for name in rest}, second)
        if drawn := [name for name in rest if name not in same and UNUSED not in name]:
            raise InputError(
                f"The weights do not fit the model {architecture.name}: they lack "
                f"{listed(drawn, 4)}, which it draws at random.",
                "If they are only the part that trained, give the rest in a safetensors file with "
                "--set model.base=FILE, or have the model load it. Otherwise check --model.",
            )
        found |= {name: first[name] for name in rest}
    return {name: tensor.to(wanted[name].dtype) for name, tensor in found.items()}
