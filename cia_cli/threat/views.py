"""What one adversary can see of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from cia_cli.base.errors import CiaError
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader, Round, Update, clients_of
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.specs import ViewName


@dataclass(frozen=True)
class View:
    """Built from the rounds alone, so it holds neither the truth nor the seed."""

    name: ViewName
    final_model: Loader
    _rounds: tuple[Round, ...]
    own_data: Records | None = None
    """What a participant trains on."""

    @property
    def rounds(self) -> tuple[Round, ...]:
        """Every round in order. The server sees all their updates, and a participant its own."""
        if self.name == "model":
            raise CiaError(
                "The attack asked for the rounds, and its view 'model' has only the final model.",
                "Declare the view 'participant', 'aggregate' or 'server' in its spec.",
            )
        return self._rounds

    @property
    def clients(self) -> tuple[str, ...]:
        return clients_of(self.rounds)


def view_of(rounds: tuple[Round, ...], name: ViewName) -> View:
    seen = {
        "model": (),
        "aggregate": tuple(replace(round, updates=()) for round in rounds),
        "server": rounds,
    }
    return View(name, rounds[-1].result, seen[name])


def participants_view(rounds: tuple[Round, ...], client: str, data: Records) -> View:
    """It does not learn who else took part."""
    seen = tuple(
        replace(
            round,
            participants=(client,) if client in round.participants else (),
            updates=tuple(update for update in round.updates if update.client == client),
        )
        for round in rounds
    )
    return View("participant", rounds[-1].result, seen, data)


def as_weights(rounds: Sequence[Round], layout: Layout, rate: float | None) -> tuple[Round, ...]:
    """Each gradient as the local model that one step along it gives.

    Without a learning `rate`, the step is as long as the one that the global model took.
    """

    def model(round: Round, update: Update) -> Weights:
        start, gradient = round.start(), update.load()
        step = rate or _fitted_step(start, round.result(), gradient)
        return layout.tied(start | {name: start[name] - step * g for name, g in gradient.items()})

    def converted(round: Round, update: Update) -> Update:
        if update.kind == "weights":
            return update
        return Update(
            update.client, update.count, partial(model, round, update), stage=update.stage
        )

    return tuple(replace(r, updates=tuple(converted(r, u) for u in r.updates)) for r in rounds)


def _fitted_step(start: Weights, result: Weights, gradient: Weights) -> float:
    moved = sum(float((result[name] - start[name]).square().sum()) for name in gradient)
    length = sum(float(tensor.square().sum()) for tensor in gradient.values())
    return float((moved / length) ** 0.5) if moved and length else 1.0


def fully_stored_rounds(rounds: tuple[Round, ...]) -> list[int]:
    """The rounds at whose end the latest update of every client so far is in the run."""
    numbers = []
    missing: set[str] = set()
    for round in rounds:
        missing |= set(round.participants)
        missing -= {update.client for update in round.updates}
        if not missing:
            numbers.append(round.number)
    return numbers
