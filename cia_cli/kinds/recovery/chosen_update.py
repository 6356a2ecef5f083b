"""The update that a reconstruction works on: who sent it, from which records, in how many steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError, NotApplicableError, listed, unknown_name
from cia_cli.core.stream import Round, clients_of, effective
from cia_cli.schema.specs import ReconstructionAttack
from cia_cli.sources.run_case import RunCase

_MOST_RECORDS = 10_000


@dataclass(frozen=True)
class ChosenUpdate:
    case: RunCase
    round: Round
    client: str | None
    """Whose records are scored. None is everyone's."""
    senders: tuple[str, ...]

    @classmethod
    def of(
        cls, case: RunCase, spec: ReconstructionAttack, client: str | None, number: int | None
    ) -> "ChosenUpdate":
        if client is not None and client not in clients_of(case.rounds):
            raise unknown_name("client", client, clients_of(case.rounds))
        single, holders = spec.view == "server", set(case.truth.owner.tolist())
        known = [name for place, name in enumerate(case.truth.clients) if place in holders]

        def present(round: Round) -> list[str]:
            stored = [update.client for update in round.updates]
            there = stored if single and not spec.tamper else round.participants
            return [name for name in ([client] if client else known) if name in there]

        rounds = [round for round in case.rounds if present(round) or not (single or client)]
        if not (chosen := [round for round in rounds if number in (None, round.number)]):
            whose = f"client {client}" if client else "a client whose records are known"
            raise InputError(
                f"The run stores no update of {whose}"
                + (f" in round {number}." if number else "."),
                f"Choose --round from: {listed([str(round.number) for round in rounds])}."
                if rounds
                else "For a recording, audit it once with --client-column or --site.",
            )
        round = chosen[0] if single else effective(chosen)[0]
        if single:
            return cls(case, round, name := present(round)[0], (name,))
        return cls(case, round, client, round.participants)

    @cached_property
    def rows(self) -> Ints:
        names = (self.client,) if self.client else self.senders
        rows = np.unique(np.concatenate([self._rows_of(name) for name in names or ("",)]))
        if not 0 < len(rows) <= _MOST_RECORDS:
            raise NotApplicableError(
                f"{len(rows):,} known records are behind that update, and 1 to {_MOST_RECORDS:,} "
                "can be scored.",
                "Choose another --client or --round.",
            )
        return self.case.dataset.in_content_order(rows)

    @property
    def count(self) -> int:
        return sum(self._counts)

    @property
    def steps(self) -> int:
        if self._is_gradient:
            return 1
        options = self.case.profile.training
        return options.local_epochs * math.ceil(max(self._counts) / options.batch_size)

    @property
    def reach(self) -> float:
        options = self.case.recipe.in_round(self.round.number)
        if self._is_gradient:
            return options.learning_rate * len(self.senders)
        speeds = np.cumsum(options.momentum ** np.arange(self.steps))
        return float(options.learning_rate * speeds.sum())

    def caveats(self) -> Iterator[str]:
        case, options = self.case, self.case.profile.training
        if not (case.recipe.declared or self._is_gradient):
            yield "The run does not say how the clients trained. --set training.KEY=VALUE helps."
        if options.optimiser != "sgd" or options.augment != "none":
            yield "Reconstruction is weak under Adam and augmentation. A low figure says little."
        if case.plan is None and len(self.rows) > self.count:
            yield (
                f"The update holds {self.count:,} of these {len(self.rows):,} records, and which "
                "is not known. No more than those can be recovered."
            )

    @property
    def _is_gradient(self) -> bool:
        sent = any(update.kind == "gradient" for update in self.round.updates)
        return sent or self.case.profile.federation.protocol == "sgd"

    @cached_property
    def _counts(self) -> list[int]:
        said = {update.client: update.count for update in self.round.updates}
        counts = [self._count_of(name, said.get(name, 0)) for name in self.senders]
        return counts or [len(self.rows)]

    def _count_of(self, client: str, said: float) -> int:
        """As the client announces it. A recording may hold a mere weight: then the records say."""
        known = max(len(self._rows_of(client)), 1)
        if said < 1 or said % 1:
            return known
        trained_on_all = self.case.truth.owners_known and not self._is_gradient
        return max(int(said), known) if trained_on_all else int(said)

    def _rows_of(self, client: str) -> Ints:
        case, truth = self.case, self.case.truth
        if case.plan and not case.profile.records.members:
            return case.plan().rows(self.round.number, client)
        if truth.owners_known and client in truth.clients:
            return np.flatnonzero(truth.owner == truth.clients.index(client))
        return np.flatnonzero(truth.member)
