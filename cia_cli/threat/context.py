"""What an attack is handed: its view, the side data granted to it, and the means to work."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from cia_cli.base.arrays import Flags, Floats
from cia_cli.base.errors import CiaError
from cia_cli.base.hashing import attackers_seed
from cia_cli.base.progress import Listener, track
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.schema.specs import Grant
from cia_cli.signals.cached import Signals
from cia_cli.threat.views import View
from cia_cli.training.shadows import Shadow, ShadowTrainer

T = TypeVar("T")


@dataclass(frozen=True)
class Granted:
    """Side data. What a spec did not ask for is None."""

    own_records: Records | None
    known_members: Records | None
    shadows: ShadowTrainer | None


@dataclass(frozen=True)
class AttackContext:
    view: View
    signals: Signals
    _granted: Granted
    _attack_seed: int
    _cache: Cache
    _cache_scope: object
    _listener: Listener

    @property
    def own_records(self) -> Records:
        """The attacker's own non-members. None of them is evaluated or sets a threshold."""
        return _if_granted(self._granted.own_records, "own_records")

    @property
    def known_members(self) -> Records:
        """Members that the attacker knows. None of them is evaluated."""
        return _if_granted(self._granted.known_members, "known_members")

    def shadows(self) -> Iterator[Shadow]:
        """Models trained like the target on samples of `own_records`, shared by all attacks."""
        return iter(_if_granted(self._granted.shadows, "own_records", "training_recipe"))

    def seed(self, purpose: str) -> int:
        """A 32-bit seed of the attacker's own. It has nothing to do with the run's."""
        return attackers_seed(self._attack_seed, purpose)

    def cached(self, inputs: object, compute: Callable[[], Floats]) -> Floats:
        """`compute()`, kept for these `inputs` and for all that the attack was handed.

        `inputs` tells one call from another: arrays, tensors, JSON values.
        """
        entry = self._cache.get_or_compute(
            (self._cache_scope, inputs), lambda: {"values": torch.tensor(compute())}
        )
        return entry["values"].numpy()

    def track(self, items: Iterable[T], task: str, total: int) -> Iterator[T]:
        """Yields `items` and shows the progress."""
        return track(items, task, total, self._listener)


@dataclass(frozen=True, eq=False)
class ChainEvidence:
    """What a membership attack and a source attack made of the same records."""

    flagged: Flags
    membership_scores: Floats
    source_scores: Floats
    """Records x clients."""


def _if_granted(data: T | None, *grants: Grant) -> T:
    if data is None:
        raise CiaError(
            "The attack used side data that it was not granted.",
            f"Declare grants={grants!r} in its spec.",
        )
    return data
