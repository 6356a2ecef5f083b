"""Everything about a simulated federation that is settled before its first round."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_seed
from cia_cli.base.references import is_on_hub
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.truth import Truth
from cia_cli.core.weights import Weights
from cia_cli.data.dataset import Dataset
from cia_cli.data.split import split, without_unseen
from cia_cli.federation.batches import Draw, OneBatchEach, ever_drawn
from cia_cli.federation.protocol import Federation, Schedule, draw_schedule
from cia_cli.federation.scenario import ATTACKER, TARGET, Scenario, active_learner, holdings_of
from cia_cli.federation.sgd import SynchronisedSgd
from cia_cli.models.architecture import as_in, choose_architecture, initial_weights
from cia_cli.models.bases import fitting_base
from cia_cli.models.layout import Layout
from cia_cli.models.pretrained import TIMM_PREFIX
from cia_cli.runs.noise_secret import RemovedSecret, needs_secret
from cia_cli.schema.documents.defences import DefenceUse, Handover
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import MAX_ROUNDS, Profile, ScenarioOptions
from cia_cli.signals.checks import outputs_of, require_outputs, require_sound_task, voids_privacy
from cia_cli.stats.caps import largest_group
from cia_cli.training.augmentation import augmented
from cia_cli.training.defences import Defences
from cia_cli.training.outline import Outline
from cia_cli.training.recipe import Recipe

_ROUNDS_KEPT_OF_MANY = 6
# At this many pixels `cnn` has 5.7 million parameters, and they grow with the area.
_MOST_PIXELS_FOR_CNN = 64 * 64


@dataclass(frozen=True)
class Plan:
    profile: Profile
    dataset: Dataset
    dealt: Truth
    """As the split left it, with members that may never be drawn."""
    schedule: Schedule
    architecture: Architecture
    runtime: Runtime
    scenario: Scenario | None
    secret: bytes | RemovedSecret | None = field(repr=False)
    """What the defences draw from. None: they draw from the profile's seed."""
    begun: Sequence[DefenceUse] = ()
    """The defences of a stored run, if any of them has had a new version since."""

    @classmethod
    def draw(
        cls,
        profile: Profile,
        dataset: Dataset,
        secret: bytes | RemovedSecret | None = None,
        stored: Architecture | None = None,
    ) -> "Plan":
        """A run that exists gives its `stored` network, which it keeps whatever `auto` is now."""
        local = profile.training.model_dump(include={"optimiser", "weight_decay", "proximal"})
        if local and profile.federation.protocol == "sgd":
            raise InputError(
                f"training.{next(iter(local))} is for local training, and under the protocol 'sgd' "
                "a client only takes one gradient.",
                "Leave it out, or use --protocol fedavg.",
            )
        dealt, scenario = split(dataset, profile), None
        if dataset.has_property is not None:
            scenario, dealt = Scenario.arrange(profile, dataset, dealt)
        elif profile.scenario != ScenarioOptions():
            raise InputError(
                "The keys under [scenario] are about a property, and none is named.",
                "Name its column with --property, or leave them out.",
            )
        options = profile.federation.model_copy(update={"rounds": _rounds(profile, dealt)})
        schedule = draw_schedule(dealt.clients, options, _seed(profile))
        architecture = _architecture(profile, dataset, stored)
        runtime = Runtime.create(profile.runtime)
        plan = cls(profile, dataset, dealt, schedule, architecture, runtime, scenario, secret)
        plan._require_sound()
        return plan

    def as_begun(self, stored: Sequence[DefenceUse]) -> "Plan":
        """With the versions of the defences that a run `stored`, so that its noise is the same."""
        now = {
            use.name: use.version for use in Defences.of(self.profile, self.profile.defence).uses
        }
        is_current = all(now.get(use.name) == use.version for use in stored)
        return self if is_current else replace(self, begun=stored)

    @cached_property
    def truth(self) -> Truth:
        if isinstance(self.secret, RemovedSecret):
            return self.secret.truth
        seen = ever_drawn(self.rows, self.schedule, self.holdings, len(self.dataset.records))
        return without_unseen(self.dealt, seen)

    @cached_property
    def holdings(self) -> dict[str, Ints]:
        return holdings_of(self.dataset, self.dealt)

    @cached_property
    def rows(self) -> Draw:
        if self.scenario:
            return self.scenario.rows
        if self.profile.federation.protocol != "sgd":
            return lambda number, client: self.holdings[client]
        secret = self.require_secret() if self.defences.learners else None
        recipe, seed = Recipe(self.profile.training, defences=self.defences), _seed(self.profile)
        return OneBatchEach(self.holdings, self.schedule, recipe, seed, self.runtime, secret)

    @cached_property
    def start(self) -> Weights:
        seed, base = derive_seed(_seed(self.profile), "initial model"), self.profile.model.base
        drawn = initial_weights(self.architecture, seed, self.runtime)
        if base is None or base == self.architecture.name:
            return drawn
        if not (given := fitting_base(self.architecture, base)):
            raise InputError(
                f"The base {base} has none of the tensors of the model {self.architecture.name}.",
                "Give --base the weights that this model is to start from, or leave it out.",
            )
        return drawn | {name: tensor.to(drawn[name].dtype) for name, tensor in given.items()}

    @cached_property
    def members(self) -> Records:
        return self.dataset.select(np.flatnonzero(self.truth.member))

    @cached_property
    def test_records(self) -> Records:
        return self.dataset.select(self.truth.rows("evaluate", "calibrate", member=False))

    @cached_property
    def kept(self) -> dict[int, set[str]]:
        """The rounds to store, each with the clients whose update is among their last to keep."""
        total, storage = len(self.schedule), self.profile.storage
        count = storage.keep_rounds
        if count == "auto":
            many = self.scenario or self.profile.federation.protocol == "sgd"
            count = _ROUNDS_KEPT_OF_MANY if many else "all"
        count = total if count == "all" else min(count, total)
        later: Counter[str] = Counter()
        kept = {}
        for number in (math.ceil(total * place / count) for place in range(count, 0, -1)):
            clients, limit = self.schedule[number - 1], storage.keep_updates
            kept[number] = {c for c in clients if limit == "all" or later[c] < limit}
            later.update(clients)
        return dict(sorted(kept.items()))

    @cached_property
    def outline(self) -> Outline:
        model = self.architecture.name
        in_library = is_on_hub(model) or model.startswith(TIMM_PREFIX)
        return Outline(
            self.profile.training,
            {client: len(rows) for client, rows in self.holdings.items()},
            self.schedule,
            by_batch=self.profile.federation.protocol == "sgd",
            drawn=self.scenario.size if self.scenario else None,
            start={name: self.start[name] for name in Layout.of(self.architecture).trained},
            pretrained=in_library or self.profile.model.base is not None,
        )

    @cached_property
    def defences(self) -> Defences:
        rows = largest_group(self.dataset.people, self.dealt.member)
        defences = Defences.of(self.profile, self.profile.defence, self.begun)
        defences = defences.for_clients(self.outline.workloads, Layout.of(self.architecture), rows)
        if self.scenario is None:
            return defences
        # An accountant assumes that every record is as likely to be drawn as any other.
        uses = tuple(use.model_copy(update={"guarantee": None}) for use in defences.uses)
        return replace(defences, uses=uses)

    @cached_property
    def handovers(self) -> list[Handover]:
        """How to do the same in the user's own stack, for each defence that can say."""
        return [one for each in self.defences.safeguards if (one := each.handover(self.outline))]

    def require_private(self) -> None:
        """Refuses a model for which the epsilon that a defence promises would not hold."""
        if any(use.guarantee for use in self.defences.uses) and (
            flaw := voids_privacy(self.architecture, self.start, self.members, self.runtime)
        ):
            raise InputError(
                f"A defence promises an epsilon, and the model would void it: {flaw}.",
                "Use GroupNorm or LayerNorm, track_running_stats=False, and no max_norm.",
            )

    def require_secret(self) -> bytes | None:
        """The secret, if the run has one. Work that needs a removed one is refused."""
        if isinstance(self.secret, RemovedSecret):
            raise needs_secret(self.secret.folder)
        return self.secret

    def actual_federation(self) -> Federation:
        """The one that trains the run. It holds the secret, so no attacker may be given it."""
        return replace(self.federation(), secret=self.require_secret())

    def federation(self) -> Federation:
        """Without the secret: its noise follows from the seed. An attacker rehearses with it."""
        profile, attackers = self.profile, {}
        if self.scenario and (weight := profile.scenario.active):
            learner = active_learner(weight, profile.training, self.scenario.size)
            attackers[self.scenario.clients[ATTACKER]] = learner
        return (SynchronisedSgd if profile.federation.protocol == "sgd" else Federation)(
            self.architecture,
            lambda number, client: self.dataset.records[self.rows(number, client)],
            self.schedule,
            Recipe(profile.training, len(self.schedule), self.defences),
            _seed(profile),
            self.runtime,
            attackers,
        )

    def _require_sound(self) -> None:
        pair = self.scenario.clients[: TARGET + 1] if self.scenario else ()
        if not (len(self.truth.rows("evaluate", member=True)) and {*pair} <= {*self.truth.clients}):
            raise InputError(
                "The clients that get to train hold too few records to evaluate any.",
                "Use fewer clients, more rounds or a larger federation.fraction.",
            )
        outputs = outputs_of(self.architecture, self.start, self.members, self.runtime)
        require_outputs(outputs, self.dataset.classes, self.architecture)
        require_sound_task(self.architecture, self.start, self.members, self.runtime)
        with self.runtime.seeded(0):
            augmented(self.profile.training.augment, self.members[:2])


def _architecture(profile: Profile, dataset: Dataset, stored: Architecture | None) -> Architecture:
    as_in_melis = profile.federation.protocol == "sgd" or dataset.has_property is not None
    shape, classes = dataset.records.shape, len(dataset.classes)
    small = "face-cnn" if as_in_melis else "cnn"
    by_size = "photo-cnn" if math.prod(shape[1:]) > _MOST_PIXELS_FOR_CNN else small
    for_pictures = stored.name if stored else dataset.task.form.picture_network or by_size
    vocabulary = len(dataset.words) if dataset.words else None
    architecture = choose_architecture(profile.model.name, shape, classes, vocabulary, for_pictures)
    return as_in(profile, dataset.task, architecture)


def _seed(profile: Profile) -> int:
    """What decides the training, once `seed` has decided the split."""
    return derive_seed(profile.seed, "repeat", profile.repeat) if profile.repeat else profile.seed


def _rounds(profile: Profile, truth: Truth) -> int:
    options = profile.federation
    if options.protocol == "central":
        return 1
    if options.epochs is None or options.protocol != "sgd":
        return options.rounds
    largest = int(np.bincount(truth.owner[truth.member]).max())
    rounds = options.epochs * math.ceil(largest / profile.training.batch_size)
    if rounds > MAX_ROUNDS:
        raise InputError(
            f"{options.epochs} epoch(s) take {rounds:,} rounds, and the limit is {MAX_ROUNDS:,}.",
            "Use fewer epochs, a larger batch or less data.",
        )
    return rounds
