"""Shadow models: trained like the target on the attacker's records, so their members are known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import DivergenceError, InputError, NotApplicableError
from cia_cli.base.files import require_disk
from cia_cli.base.hashing import derive_rng, derive_seed, digest
from cia_cli.base.progress import relay, track
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.core.task import FORMS
from cia_cli.core.weights import Weights, is_finite, size_in_bytes
from cia_cli.models.architecture import OUTPUT_UNITS, build, identity_of, initial_weights
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import FederationOptions
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_named, task_of
from cia_cli.training.recipe import PROBE_SIZE, Job, Recipe
from cia_cli.training.trainer import train_many

# Raise it when shadow training changes, so that cached models are not used.
_VERSION = 2
_LEAST_SHARE_LEFT_OUT = 0.1


def shadow_size(members: int, pool: int) -> int:
    """The records of each shadow: as many as the target had, if that leaves some out."""
    return min(members, int(pool * (1 - _LEAST_SHARE_LEFT_OUT)))


@dataclass(frozen=True)
class Imitation:
    """What the attacker knows of the target's training."""

    recipe: Recipe
    epochs: int
    size: int
    loss: float | None
    """The final mean loss on the known members. Shadows stop there, which gives a like fit."""
    frozen: Weights = field(default_factory=dict)
    """The target's tensors that never train."""
    federation: FederationOptions | None = None
    """Given where the recipe works through the rounds, so that a shadow needs rounds too."""


@dataclass(frozen=True)
class Shadow:
    model: Weights
    members: Ints
    """The rows of the attacker's own records that trained it, in random order."""
    non_members: Ints
    """All the other rows, in random order."""


@dataclass(frozen=True)
class ShadowTrainer:
    architecture: Architecture
    imitation: Imitation
    pool: Records
    count: int
    seed: int
    runtime: Runtime
    cache: Cache
    federate: Callable[..., Weights] | None = None

    def __iter__(self) -> Iterator[Shadow]:
        """Yields the shadows one at a time. Each is cached as soon as it is trained."""
        if numbers := self.lacking():
            self._train(numbers)
        for number in track(range(self.count), "Reading shadow models", self.count, relay):
            if (model := self.cache.get(self._key(number))) is None:
                raise InputError(
                    f"The cache {self.cache.folder} was changed during the attack.",
                    "Run the command again.",
                )
            yield Shadow(model, *self._rows(number))

    @property
    def size(self) -> int:
        return shadow_size(self.imitation.size, len(self.pool))

    def lacking(self) -> list[int]:
        """The numbers of the shadows that are not in the cache."""
        return [n for n in range(self.count) if self.cache.get(self._key(n)) is None]

    def _train(self, numbers: list[int]) -> None:
        require_disk(
            self.cache.folder,
            len(numbers) * size_in_bytes(self._job(numbers[0]).start),
            "Free some space, or train fewer shadow models with --set shadows.count=N.",
        )
        jobs, like = map(self._job, numbers), self.imitation
        models = train_many(self.architecture, jobs, self.runtime)
        if like.federation and self.federate:
            models = (self.federate(like, self.architecture, job, self.runtime) for job in jobs)
        pairs = zip(numbers, models, strict=True)
        for number, model in track(pairs, "Training shadow models", len(numbers), relay):
            if not is_finite(model):
                raise DivergenceError(
                    f"Shadow model {number + 1} diverged.",
                    "Try other shadows with --set attack.seed=N, or a lower "
                    "training.learning_rate.",
                )
            in_units = model | ({} if self._units is None else {OUTPUT_UNITS: self._units})
            self._require_learnt(number, in_units)
            self.cache.put(self._key(number), in_units)

    def _require_learnt(self, number: int, model: Weights) -> None:
        """A guessed recipe may not suit the data, and such shadows would find nothing."""
        if self.imitation.recipe.declared or not FORMS[self.architecture.labels].continuous:
            return
        network = build(self.architecture, model, self.runtime)
        task, records = task_of(network), self.pool[self._rows(number)[0]][:PROBE_SIZE]
        fit = task.measure(outputs.logits(network, records, self.runtime), records.labels)
        if fit.low <= task.baseline(records.labels):
            raise NotApplicableError(
                "The shadow models learn nothing by a guessed recipe.",
                "Say how the model was trained with --set training.KEY=VALUE.",
            )

    def _rows(self, number: int) -> list[Ints]:
        order = derive_rng(self.seed, "shadow records", number).permutation(len(self.pool))
        return np.split(order, [self.size])

    def _job(self, number: int) -> Job:
        seed = derive_seed(self.seed, "shadow", number)
        records, loss = self.pool[self._rows(number)[0]], self.imitation.loss
        if self._units is not None:
            mean, spread = self._units
            records = replace(records, labels=(records.labels - mean) / spread)
            loss = loss and loss / float(spread.square().mean())
        return Job(
            start=initial_weights(self.architecture, seed, self.runtime) | self.imitation.frozen,
            records=records,
            options=self.imitation.recipe.options,
            epochs=self.imitation.epochs,
            seed=seed,
            stop_at_loss=loss,
            safeguards=self.imitation.recipe.defences.safeguards,
        )

    @cached_property
    def _units(self) -> torch.Tensor | None:
        """A guessed recipe suits only labels of about size 1, so those are what it is given."""
        if self.imitation.recipe.declared or not task_named(self.architecture.task).standardised:
            return None
        labels = self.pool.labels
        return torch.stack([labels.mean(dim=0), labels.std(dim=0).clamp_min(1e-30)])

    @cached_property
    def _origin(self) -> str:
        imitation = self.imitation
        like = vars(imitation) | {"recipe": imitation.recipe.identity, "units": self._units}
        return digest(identity_of(self.architecture), like, self.pool.fingerprint, self.seed)

    def _key(self, number: int) -> object:
        arithmetic = self.runtime.precision, self.runtime.options.bfloat16
        return "shadow", _VERSION, arithmetic, self._origin, number
