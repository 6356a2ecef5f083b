"""The points at which a defence can change training, and a profile's defences set up for a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.defences import DefenceUse, Guarantee, Handover
from cia_cli.schema.profile import Profile, options_for
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence
from cia_cli.stats.caps import Curve, tpr_cap
from cia_cli.training.outline import Outline, Workload

_Steps = Sequence[Callable[[torch.Tensor], torch.Tensor]]


@dataclass(frozen=True)
class Learner:
    """Replaces the way in which a client draws batches and takes gradients."""

    batches: Callable[[], Sequence[torch.Tensor]]
    """The rows of each batch of one epoch."""
    backward: Callable[[nn.Module, Records], None]
    """Fills in the network's gradients."""
    guarantee: Guarantee | None = None
    """What this gives the client's records over its whole workload."""
    accumulate: Callable[[nn.Module, Records], None] | None = None
    """Adds the share of some of a batch's records to the gradients, and remembers nothing.

    If it is given, a batch that does not fit in memory goes through it in parts. `backward` is
    then called with no records, and must finish the gradients that it finds.
    """
    curve: Curve | None = None
    """All the pairs of epsilon and delta that hold, which cap the TPR lower than one pair does."""


class Safeguard:
    """Does nothing. A defence overrides what it needs, and draws from torch's global generator.

    `network` is the client's model, and `workload` all its training. The `outline` has the public
    facts of the whole federation.
    A `change` is a model minus the round's starting model, as one vector. Return a new vector,
    or the same one untouched.
    """

    def adapt(self, outline: Outline, is_free: Callable[[str], bool]) -> Mapping[str, Any]:
        """Before a new run: the settings that suit this defence better, by dotted key.

        Only those are taken that the user left unset, which `is_free(key)` tells.
        """
        return {}

    def as_of(self, version: str) -> "Safeguard | None":
        """What an earlier `version` did, so that a run which began with it can go on."""
        return None

    def handover(self, outline: Outline) -> Handover | None:
        """How to do the same in the user's own stack."""
        return None

    def prepare(self, network: nn.Module) -> None:
        """At the client, before it trains."""

    def learner(self, workload: Workload) -> Learner | None:
        """Only one of a run's defences may give one."""
        return None

    def adjust_gradients(self, network: nn.Module) -> None:
        """At the client, before each step."""

    def send(self, change: torch.Tensor) -> torch.Tensor:
        """At the client, on its update. The server sees only what this returns."""
        return change

    def receive(self, change: torch.Tensor) -> torch.Tensor:
        """At the server, on each update that it has seen."""
        return change

    def release(self, change: torch.Tensor, largest_share: float) -> torch.Tensor:
        """At the server, on the mean, in which no client weighs more than `largest_share`."""
        return change


@dataclass(frozen=True)
class Defences:
    uses: tuple[DefenceUse, ...] = ()
    safeguards: tuple[Safeguard, ...] = ()
    learners: Mapping[str, Learner] = field(default_factory=dict)

    @classmethod
    def of(
        cls, profile: Profile, names: Iterable[str], begun: Sequence[DefenceUse] = ()
    ) -> "Defences":
        """Each is in the version that a stored run has `begun` with, if its plugin still has it."""
        uses, safeguards, versions = [], [], {use.name: use.version for use in begun}
        for spec in (installed().find(Defence, name) for name in names):
            own = options_for(spec, profile)
            about = {key: getattr(spec, key) for key in ("name", "version", "summary", "view")}
            safeguard, version = spec.load()(own), versions.get(spec.name, spec.version)
            if version != spec.version and (earlier := safeguard.as_of(version)):
                safeguard, about["version"] = earlier, version
            uses.append(DefenceUse(**about, options=own.model_dump(mode="json"), guarantee=None))
            safeguards.append(safeguard)
        return cls(tuple(uses), tuple(safeguards))

    def for_clients(
        self, workloads: Mapping[str, Workload], layout: Layout, rows: int = 1
    ) -> "Defences":
        """With each client's learner, and what those guarantee a person with that many `rows`."""
        uses, learners = [], dict[str, Learner]()
        for use, safeguard in zip(self.uses, self.safeguards, strict=True):
            own = {c: one for c, work in workloads.items() if (one := safeguard.learner(work))}
            if own and learners:
                raise InputError(
                    f"The defence '{use.name}' replaces the clients' gradients, as another does.",
                    "Use only one of them.",
                )
            if layout.has_statistics and any(learner.guarantee for learner in own.values()):
                raise InputError(
                    f"The defence '{use.name}' promises an epsilon, and BatchNorm would void it: "
                    "its statistics mix the records and are sent as they are.",
                    "Use a model with GroupNorm or LayerNorm.",
                )
            learners |= own
            guarantee = _weakest([own.get(client) for client in workloads], rows)
            uses.append(use.model_copy(update={"guarantee": guarantee}))
        if any(use.view != "server" for use in uses) and self.act_on_received:
            raise InputError(
                "The server cannot change single updates that another defence hides from it.",
                "Clip at the clients instead, or leave out the defence that hides the updates.",
            )
        return Defences(tuple(uses), self.safeguards, learners)

    def act_in(self, *methods: str) -> bool:
        """Whether any of them overrides one of those methods of `Safeguard`."""
        pairs = product(map(type, self.safeguards), methods)
        return any(getattr(kind, name) is not getattr(Safeguard, name) for kind, name in pairs)

    @property
    def act_on_received(self) -> bool:
        return self.act_in("receive")

    @property
    def act_on_gradients(self) -> bool:
        return self.act_in("learner", "adjust_gradients")

    @property
    def may_add_noise(self) -> bool:
        """Any defence that changes gradients or updates may, whatever it says of itself."""
        return self.act_on_gradients or self.act_in("send", "receive", "release")

    def send(self, start: Weights, model: Weights, names: Sequence[str]) -> Weights:
        return _changed(start, model, names, [each.send for each in self.safeguards])

    def receive(self, start: Weights, model: Weights, names: Sequence[str]) -> Weights:
        return _changed(start, model, names, [each.receive for each in self.safeguards])

    def release(self, start: Weights, mean: Weights, names: Sequence[str], share: float) -> Weights:
        steps = [partial(each.release, largest_share=share) for each in self.safeguards]
        return _changed(start, mean, names, steps)


def _weakest(learners: list[Learner | None], rows: int) -> Guarantee | None:
    given = [(each.guarantee, each.curve) for each in learners if each and each.guarantee]
    if len(given) < len(learners):
        return None
    curves = {curve or Curve.of_pair(pair.epsilon, pair.delta) for pair, curve in given}
    return Guarantee(
        epsilon=max(pair.epsilon for pair, _ in given),
        delta=max(pair.delta for pair, _ in given),
        tpr_cap=tpr_cap(list(curves), rows),
        cap_rows=rows,
    )


def _changed(start: Weights, model: Weights, names: Sequence[str], steps: _Steps) -> Weights:
    """`model`, with the steps applied to the change in the tensors of those `names`."""
    if not steps:
        return model
    # The order decides which weight gets which noise, and stored runs are resumed in this one.
    names = sorted(names)
    change = untouched = torch.cat([(model[name] - start[name]).flatten() for name in names])
    for step in steps:
        change = step(change)
    if change is untouched:
        return model
    parts = change.split([start[name].numel() for name in names])
    pairs = zip(names, parts, strict=True)
    return model | {name: start[name] + part.view(start[name].shape) for name, part in pairs}
