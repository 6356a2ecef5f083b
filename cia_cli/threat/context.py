"""What an attack on a stored run is handed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cia_cli.base.arrays import Flags, Floats
from cia_cli.core.cache import Cache
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.signals.cached import Signals
from cia_cli.threat.adversary import FederatedAdversary
from cia_cli.threat.views import View


@dataclass(frozen=True)
class AttackContext(FederatedAdversary):
    """A `view` of a stored run, and the `signals` that measure its models on records."""

    view: View
    signals: Signals
    _attack_seed: int
    _cache: Cache
    _cache_scope: object

    @property
    def task(self) -> Task:
        """How the model meets a record: the form of its labels, its loss and its groups."""
        return self.signals.task

    def references(self) -> list[Weights]:
        """Like models that trained on none of the records, where the source comes with some."""
        return []

    def cached(self, inputs: object, compute: Callable[[], Floats]) -> Floats:
        """`compute()`, kept for these `inputs` and for all that the attack was handed.

        `inputs` tells one call from another: arrays, tensors, JSON values.
        """
        entry = self._cache.get_or_compute(
            (self._cache_scope, inputs), lambda: {"values": torch.tensor(compute())}
        )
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
