"""Shadow models: trained like the target on the attacker's records, so their members are known."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import DivergenceError, NotApplicableError
from cia_cli.base.files import require_disk
from cia_cli.base.hashing import derive_rng, derive_seed, digest
from cia_cli.base.memory import free_memory
from cia_cli.base.progress import relay, track
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.core.task import FORMS
from cia_cli.core.weights import Weights, is_finite, size_in_bytes
from cia_cli.models.architecture import OUTPUT_UNITS, build, identity_of, initial_weights, skeleton
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import FederationOptions
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_named, task_of
from cia_cli.training.recipe import PROBE_SIZE, Job, Recipe
from cia_cli.training.trainer import train_many

# Raise it when shadow training changes, so that cached models are not used.
_VERSION = 2
_LEAST_SHARE_LEFT_OUT = 0.1
# Until it is stored, a shadow takes its start, its result, and the copy that a worker sends.
_COPIES = 3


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
        """Yields the shadows one at a time. The cache holds each from the moment it is trained."""
        if numbers := [n for n in range(self.count) if not self.cache.hold(self._key(n))]:
            self._train(numbers)
        for number in track(range(self.count), "Reading shadow models", self.count, relay):
            model = self.cache.get(self._key(number))
            assert model is not None
            model |= {n: t.clone() for n, t in self.imitation.frozen.items() if n not in model}
            yield Shadow(model, *self._rows(number))

    @property
    def size(self) -> int:
        return shadow_size(self.imitation.size, len(self.pool))

    def lacking(self) -> list[int]:
        """The numbers of the shadows that are not in the cache."""
        return [n for n in range(self.count) if self._key(n) not in self.cache]

    def _train(self, numbers: list[int]) -> None:
        whole = size_in_bytes(skeleton(self.architecture).state_dict())
        needed = len(numbers) * (whole - size_in_bytes(self.imitation.frozen))
        require_disk(
            self.cache.folder,
            int(needed + min(needed, self.cache.limit)),
            "Free some space, train fewer shadow models with --set shadows.count=N, or keep none "
            "for later commands with --set storage.cache_gb=0.",
        )
        pairs = zip(numbers, self._trained(numbers, whole), strict=True)
        tracked = track(pairs, "Training shadow models", len(numbers), relay)
        began = time.perf_counter()
        for done, (number, model) in enumerate(tracked, start=1):
            if not is_finite(model):
                raise DivergenceError(
                    f"Shadow model {number + 1} diverged.",
                    "Try other shadows with --set attack.seed=N, or a lower "
                    "training.learning_rate.",
                )
            in_units = model | ({} if self._units is None else {OUTPUT_UNITS: self._units})
            self._require_learnt(number, in_units)
            seconds = (time.perf_counter() - began) / done
            self.cache.put(self._key(number), self._without_frozen(in_units), seconds)

    def _trained(self, numbers: list[int], size: int) -> Iterator[Weights]:
        """No more jobs are drawn at once than the budget holds, for models of that `size`."""
        like, each = self.imitation, _COPIES * size
        if like.federation and self.federate:
            for job in map(self._job, numbers):
                yield self.federate(like, self.architecture, job, self.runtime)
            return
        # Weights wait in the host's memory, also where they train on a GPU.
        on_host = max(free_memory() // 2 // each, 1)
        most = self.runtime.fitting(each, min(len(numbers), on_host))
        for first in range(0, len(numbers), most):
            jobs = map(self._job, numbers[first : first + most])
            yield from train_many(self.architecture, jobs, self.runtime)

    def _without_frozen(self, model: Weights) -> Weights:
        """The target holds those tensors already, and they may be nearly all of the model."""
        frozen = self.imitation.frozen
        return {n: t for n, t in model.items() if not (n in frozen and torch.equal(t, frozen[n]))}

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
