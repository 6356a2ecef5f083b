"""A case is what is under attack, with its truth. A plugin gets only an `Adversary` of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import NotApplicableError, unknown_name
from cia_cli.base.progress import Listener, silent
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import Options
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.truth import Role, Truth
from cia_cli.data.dataset import Dataset
from cia_cli.federation.plan import Plan
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.audit import SMALLEST_GROUP
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Profile, TrainingOptions, options_for
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, MembershipAttack, Reading, Spec
from cia_cli.stats.chance import chance_of
from cia_cli.threat.adversary import Grants
from cia_cli.threat.runner import run_plugin
from cia_cli.training.defences import Defences
from cia_cli.training.recipe import Recipe

_CHECKPOINTS = 6
# Each participant takes its attacks again, so of more clients than this a sample is tried.
_MOST_PARTICIPANTS = 4


class Case(ABC):
    listener: Listener

    @abstractmethod
    def options(self, spec: Spec) -> Options:
        """That plugin's options, as the user set them."""

    def call(self, spec: Spec, *given: object, listener: Listener | None = None) -> Any:
        """What the plugin's code makes of `given` and its options."""
        return run_plugin(spec, listener or self.listener, spec.load(), *given, self.options(spec))


@dataclass(frozen=True)
class TrainingCase(Case):
    """A federation and its records. Its training may still be under way."""

    profile: Profile
    dataset: Dataset
    truth: Truth
    architecture: Architecture
    plan: Callable[[], Plan] | None
    """Draws a simulated run's plan."""
    listener: Listener = field(default=silent, kw_only=True)
    attacker: str | None = field(default=None, kw_only=True)
    """The client that plays the participant. None leaves that to `participant`."""

    @property
    def offers(self) -> tuple[Reading, ...]:
        """What attacks can read of the model. With its weights, it can be run on any record."""
        return "outputs", "weights"

    @staticmethod
    def of_plan(plan: Plan) -> "TrainingCase":
        profile, first = plan.profile, None
        if profile.attack.participant is None and plan.scenario is None:
            # The stored run will list its clients in their order of appearance.
            first = plan.schedule[min(plan.kept) - 1][0]
        known = profile, plan.dataset, plan.truth, plan.architecture
        return TrainingCase(*known, lambda: plan, attacker=first)

    @property
    def stored(self) -> list[int]:
        """The numbers of the rounds that the run keeps."""
        assert self.plan is not None
        return list(self.plan().kept)

    @cached_property
    def recipe(self) -> Recipe:
        """A run must open after the plugin of one of its defences has been removed."""
        profile = self.profile
        names = filter(installed().of_kind(Defence).__contains__, profile.defence)
        declared = bool(self.plan or profile.defence or profile.training != TrainingOptions())
        return Recipe(profile.training, self.stored[-1], Defences.of(profile, names), declared)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.create(self.profile.runtime)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.architecture)

    @cached_property
    def participant(self) -> str:
        """The client that attacks: the first, or one that holds none of the user's records."""
        truth, wanted = self.truth, self.attacker or self.profile.attack.participant
        if wanted is not None and wanted not in truth.clients:
            raise unknown_name("client", wanted, truth.clients)
        if self.profile.data.property:
            return wanted or min(truth.clients)
        holders = set(truth.owner.tolist())
        idle = (client for place, client in enumerate(truth.clients) if place not in holders)
        return wanted or next(idle, truth.clients[0] if truth.clients else "")

    @cached_property
    def participants(self) -> list[str]:
        """The clients that an audit tries in that part: all, or the first, largest and smallest."""
        if self.profile.attack.participant or self.profile.data.property:
            return [self.participant]
        sizes, owners = self.sizes, self.truth.owner[self.truth.rows("evaluate", member=True)]
        able = sorted(
            (sizes[client], client)
            for place, client in enumerate(self.truth.clients)
            if (owners != place).sum() >= SMALLEST_GROUP
        )
        tried = able if len(able) <= _MOST_PARTICIPANTS else [able[-1], able[0]]
        return list(dict.fromkeys([self.participant, *(client for _, client in tried)]))

    def as_participant(self, client: str) -> Self:
        return self if client == self.participant else replace(self, attacker=client)

    def cases_for(self, spec: Spec) -> list[Self]:
        """The cases on which an audit runs that attack."""
        if is_by_each_participant(spec):
            return [self.as_participant(client) for client in self.participants]
        return [self]

    @property
    def sizes(self) -> dict[str, float]:
        """How many records each client has."""
        return {c: (self.truth.owner == n).sum() for n, c in enumerate(self.truth.clients)}

    @property
    def is_attached(self) -> bool:
        """Whether the user gave the members and the non-members. Otherwise cia drew them."""
        return bool(self.profile.records.members or self.profile.data.non_members)

    @property
    def copies(self) -> Ints:
        """A number for each row, which only its exact copies share."""
        return self.dataset.content_rank

    @cached_property
    def units(self) -> Ints:
        """A number for each row. Rows that share one count once in each test and interval."""
        if (groups := self.dataset.groups) is None:
            return self.copies
        further = np.arange(len(groups), len(self.truth.role))
        return np.concatenate([np.unique(groups, return_inverse=True)[1], further])

    @property
    def task(self) -> Task:
        return self.dataset.task

    @property
    def held_by_participant(self) -> Flags:
        return np.asarray(self.truth.owner == self.truth.clients.index(self.participant))

    def options(self, spec: Spec) -> Options:
        return options_for(spec, self.profile)

    def rows(self, *roles: Role, member: bool | None = None) -> Ints:
        """The rows of those `roles` in content order, in which members do not stand out.

        `member` keeps only the members, or only the others.
        """
        return self.dataset.in_content_order(self.truth.rows(*roles, member=member))

    def records(self, *roles: Role, member: bool | None = None) -> Records:
        """The records in those `rows`."""
        return self.dataset.records[self.rows(*roles, member=member)]

    def is_member(self, *roles: Role) -> Flags:
        """For each of those `records`."""
        return self.truth.member[self.rows(*roles)]

    def one_of_each_unit(self, rows: Ints) -> Ints:
        """The first of those `rows` in each of the `units`, in their order."""
        return rows[np.sort(np.unique(self.units[rows], return_index=True)[1])]

    def sites_of(self, rows: Ints) -> tuple[Ints, Sequence[str]]:
        """Each row's place among the names. A non-member has -1, unless the data gives its site."""
        sites = self.dataset.sites
        if sites is None or len(sites) <= self.truth.rows("calibrate").max():
            return self.truth.owner[rows], self.truth.clients
        names, places = np.unique(sites, return_inverse=True)
        return places[rows], names.tolist()

    def chance_of(self, scores: Floats, rows: Ints) -> float:
        """The p-value of those rows' `scores`, compared within each label and site."""
        sites, member = self.sites_of(rows)[0], self.truth.member[rows]
        # Sites that lack members or non-members are pooled.
        has_both = np.isin(sites, np.intersect1d(sites[member], sites[~member]))
        sites, labels = np.where(has_both, sites + 1, 0), self.dataset.label_groups[rows]
        return chance_of(scores, member, self.units[rows], sites * (labels.max() + 1) + labels)

    def grants(self, spec: Spec) -> Grants:
        own = self.records("fit", member=False) if "own_records" in spec.granted else None
        known = self.records("fit", member=True) if "known_members" in spec.granted else None
        if known is not None and not len(known):
            raise NotApplicableError(
                f"The attack '{spec.name}' needs known members, and the run has none to spare.",
                "Train a run in which the clients hold more records.",
            )
        told = spec.view != "model" or "training_recipe" in spec.granted or reads_change(spec)
        return Grants(own, known, self.recipe if told else None)


def is_by_each_participant(spec: Spec) -> bool:
    """In an audit, each client that is tried makes a participant's membership attack."""
    return spec.view == "participant" and isinstance(spec, MembershipAttack)


def reads_change(spec: Spec) -> bool:
    return isinstance(spec, MembershipAttack) and spec.reads == "change"


def checkpoints(numbers: Sequence[int]) -> list[int]:
    """A few of those rounds, evenly spaced, with the last."""
    places = np.unique(np.linspace(0, len(numbers) - 1, _CHECKPOINTS).round().astype(int))
    return [numbers[place] for place in places]
