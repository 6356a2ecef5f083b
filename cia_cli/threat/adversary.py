"""The adversary: one view and its grants, which is all that a plugin can reach."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from cia_cli.base.errors import CiaError
from cia_cli.base.hashing import derive_seed
from cia_cli.base.progress import relay, track
from cia_cli.core.records import Records
from cia_cli.schema.specs import Grant
from cia_cli.training.recipe import Recipe
from cia_cli.training.shadows import Shadow, ShadowTrainer

T = TypeVar("T")


@dataclass(frozen=True)
class Grants:
    """Side data. What a spec did not ask for is None."""

    own_records: Records | None = None
    known_members: Records | None = None
    recipe: Recipe | None = None
    shadows: ShadowTrainer | None = None


@dataclass(frozen=True)
class Adversary:
    """The base of every attack's context. The attack's spec names the grants that it needs."""

    _grants: Grants = field(default=Grants(), kw_only=True)

    @property
    def own_records(self) -> Records:
        """The attacker's own non-members. None of them is evaluated or sets a threshold."""
        return _if_granted(self._grants.own_records, "own_records")

    @property
    def known_members(self) -> Records:
        """Members that the attacker knows. None of them is evaluated."""
        return _if_granted(self._grants.known_members, "known_members")

    @property
    def recipe(self) -> Recipe:
        """How the clients train. The server announces it, so every view of the rounds has it."""
        return _if_granted(self._grants.recipe, "training_recipe")

    def shadows(self) -> Iterator[Shadow]:
        """Models trained like the target on samples of `own_records`, shared by all attacks."""
        return iter(_if_granted(self._grants.shadows, "own_records", "training_recipe"))

    def track(self, items: Iterable[T], task: str, total: int) -> Iterator[T]:
        """Yields the `total` `items`, under a progress bar that is named `task`."""
        return track(items, task, total, relay)


class FederatedAdversary(Adversary):
    _attack_seed: int

    def seed(self, purpose: str) -> int:
        """A 32-bit seed for that `purpose`, which has nothing to do with the run's."""
        return derive_seed(self._attack_seed, "attack", purpose) % 2**32


def _if_granted(data: T | None, *grants: Grant) -> T:
    if data is None:
        raise CiaError(
            "The attack used side data that it was not granted.",
            f"Declare grants={grants!r} in its spec.",
        )
    return data
