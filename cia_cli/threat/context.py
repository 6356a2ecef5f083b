"""What attacks on a stored run are handed: a view of it, one update, or a table of predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from cia_cli.base.arrays import Flags, Floats
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture
from cia_cli.signals.cached import Signals
from cia_cli.signals.scorer import Scorer
from cia_cli.threat.adversary import FederatedAdversary
from cia_cli.threat.views import View
from cia_cli.training.shadows import Shadow


@dataclass(frozen=True)
class AttackContext(FederatedAdversary):
    """A `view` of a stored run, and the `signals` that measure its models on records."""

    view: View
    signals: Signals
    _attack_seed: int
    _cache: Cache
    _cache_scope: object
    _whole: View | None = field(default=None, kw_only=True)

    @property
    def uncut_view(self) -> View:
        """The `view` with its later rounds, where a plot by round has left them out.

        Use it only to choose how hard to look and where to take gradients, so that the plot takes
        no work of its own.
        """
        return self._whole or self.view

    @property
    def task(self) -> Task:
        """How the model meets a record: the form of its labels, its loss and its groups."""
        return self.signals.task

    def references(self) -> list[Weights]:
        """Like models that trained on none of the records, where the source comes with some."""
        return []

    def insiders(self) -> list[Weights]:
        """Like models that trained on each record, member or not, where the source has some."""
        return []

    def cached(self, inputs: object, compute: Callable[[], Floats]) -> Floats:
        """`compute()`, kept for these `inputs` and for all that the attack was handed.

        `inputs` tells one call from another: arrays, tensors, JSON values.
        """
        key = self._cache_scope, inputs
        entry = self._cache.get_or_compute(key, lambda: {"values": torch.tensor(compute())})
        return entry["values"].numpy()


@dataclass(frozen=True, eq=False)
class ChainEvidence:
    """What two attacks made of the same records.

    `flagged` marks those whose `membership_scores` pass the threshold.
    """

    flagged: Flags
    membership_scores: Floats
    source_scores: Floats
    """Records x clients."""


@dataclass(frozen=True, kw_only=True)
class ReconstructionContext(FederatedAdversary):
    """One update, with what the server knows of how it came about."""

    task: Task
    start: Weights
    """The model that the clients got."""
    change: Weights
    """For each trained tensor: the start less what came back. It is empty for `tamper`."""
    count: int
    """The records behind the change."""
    steps: int
    """The steps of training that a client took."""
    reach: float
    """The change that SGD would make of a constant mean gradient of 1."""
    categories: tuple[slice, ...]
    """The stretches of a table's inputs in which one entry is 1, and the others are 0."""
    _architecture: Architecture
    _runtime: Runtime
    _attack_seed: int

    def network(self, weights: Weights) -> nn.Module:
        """The model with a copy of those `weights`, on the device, in evaluation mode."""
        return build(self._architecture, weights, self._runtime)


def listed_model(place: int) -> Weights:
    """Stands for that model of the table: 0 is the audited one, and the references follow."""
    return {"place": torch.tensor([place])}


class ListedSignals(Signals):
    """Looks the outputs up. The records' inputs are records x models x outputs."""

    def _measure(
        self,
        signal: Callable[..., Any],
        model: Weights,
        records: Records,
        *key: object,
        **given: Any,
    ) -> torch.Tensor:
        if signal is not Scorer.logits:
            raise NotApplicableError(
                "It needs the model's weights.", "Audit the model itself with --weights."
            )
        return records.stored[:, int(model["place"])].clone()


@dataclass(frozen=True)
class PredictionsContext(AttackContext):
    """For a run that has no model, but a table of what models said."""

    _references: int
    _models: int

    def references(self) -> list[Weights]:
        return [listed_model(1 + place) for place in range(self._references)]

    def insiders(self) -> list[Weights]:
        return [listed_model(place) for place in range(1 + self._references, self._models)]

    def shadows(self) -> Iterator[Shadow]:
        rows = np.arange(len(self.own_records))
        return (Shadow(model, rows[:0], rows) for model in self.references())
