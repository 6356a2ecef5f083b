"""Reads recorded rounds as whole models, with the names and types of the one that is audited."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import torch
from torch import Tensor, nn

from cia_cli.base.errors import InputError, listed
from cia_cli.core.stream import Round, Update
from cia_cli.core.weights import Weights, half_type
from cia_cli.models.architecture import skeleton
from cia_cli.models.layout import Layout
from cia_cli.models.lists import every_tensor, names_of_list
from cia_cli.models.names import UNUSED, is_list, matched
from cia_cli.models.unsent import unsent_tensors
from cia_cli.schema.manifest import Architecture

_ROUNDING = 1e-4


def model_names(weights: Weights, network: nn.Module, any_size: int = -1) -> dict[str, str]:
    """The `network`'s name for each of the recorded tensors. `any_size` is `names_of_list`'s."""
    if not is_list(weights):
        return matched(weights, every_tensor(network))
    places = sorted(weights, key=lambda place: int(place.partition(" ")[0]))
    names = names_of_list([weights[place] for place in places], network, any_size)
    return dict(zip(places, names, strict=True))


class Conformed:
    """An update or a result gets what it lacks from its round's start, and that from the first.

    What the first lacks too is `unsent`, and comes from the user's `base` or from the model.
    Gradients and differences stay as partial as they are.
    """

    def __init__(self, rounds: Sequence[Round], architecture: Architecture, base: Weights) -> None:
        self._architecture, self._network = architecture, skeleton(architecture)
        self._types = {name: each.dtype for name, each in self._network.state_dict().items()}
        # Under --lora-rank the base is no part of the weights, though a recording may hold it.
        self._fixed = {n: t for n, t in every_tensor(self._network).items() if n not in self._types}
        self._aliases = Layout.of(architecture).aliases
        self._known: dict[object, dict[str, str]] = {}
        self._first: Weights = {}
        self._require_same_base(rounds[-1].result())
        first = self._named(rounds[0].start())
        self.unsent = [name for name in self._types if name not in first]
        if self.unsent:
            first |= unsent_tensors(architecture, self.unsent, base)
        self._first = first
        self._names_in = cache(lambda round: self._names(round.start()))
        self._latest_start = lru_cache(maxsize=1)(self._start)
        self.rounds = tuple(map(self._round, rounds))

    def _round(self, round: Round) -> Round:
        updates = tuple(replace(u, load=partial(self._update, round, u)) for u in round.updates)
        start, result = partial(self._start, round), partial(self._result, round)
        return replace(round, start=start, result=result, updates=updates)

    def _start(self, round: Round) -> Weights:
        return self._first | self._named(round.start())

    def _result(self, round: Round) -> Weights:
        return self._filled(round, self._named(round.result()))

    def _update(self, round: Round, update: Update) -> Weights:
        sent = update.load()
        # The recorder keeps only the tensors that change, under the names that the start has.
        by_place = all(name.isdecimal() for name in sent) and is_list(sent)
        sent = self._named(sent, self._names_in(round) if by_place else None)
        if update.kind != "weights":
            return sent
        for name, tensor in sent.items():
            if half := half_type(tensor):
                # Against an exact start, the start's own rounding would pass for a change.
                start = self._latest_start(round)[name]
                sent[name] = tensor + (start - start.to(half).to(start.dtype)).nan_to_num()
        return self._filled(round, sent)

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
            if given.shape != fixed.shape or not torch.allclose(given, fixed, _ROUNDING, 1e-7):
                raise InputError(
                    f"The recording's {name} is not that of {self._architecture.name}.",
                    "Name the base that was trained on with --model. If that layer trained too, "
                    "add it to model.lora.also_train.",
                )

    def _newest(self, name: str, versions: list[Tensor]) -> Tensor:
        """A tied tensor may be sent under one of its names, and keep its first value elsewhere."""
        first = self._first.get(name)
        return next((t for t in versions if first is None or not t.equal(first)), versions[0])
