"""What one adversary can see of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from cia_cli.base.errors import CiaError
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader, Round, Update, clients_of, effective
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.specs import ViewName
from cia_cli.training.recipe import Recipe


@dataclass(frozen=True)
class View:
    """Built from the rounds alone, so it holds neither the truth nor the seed."""

    name: ViewName
    final_model: Loader
    _rounds: tuple[Round, ...]
    own_data: Records | None = None
    """What a participant trains on."""
    published: tuple[Round, ...] = ()
    """From a public base to the final model, with a round for each published checkpoint.

    A tensor whose start is not public, such as a new head, does not change in the first.
    """
    new: tuple[str, ...] = ()
    """The names of such tensors, but for a LoRA's A."""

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


@dataclass(frozen=True)
class ParticipantRound(Round):
    """A round as one client knows it. It is not told who the others are."""

    others: int
    """How many others took part."""
    share: float
    """The weight of its own update in the server's mean."""
    summed: bool
    """Whether the server steps along the sum of gradients instead."""


def as_participant(round: Round, client: str | None) -> ParticipantRound:
    """The participant's view, for attacks on stored runs and on the stream alike."""
    own = tuple(update for update in round.updates if update.client == client)
    named = tuple(each for each in round.participants if each == client)
    # Updates that were not kept are taken to be of the others' mean size.
    total = sum(u.count for u in round.updates) * len(round.participants)
    return ParticipantRound(
        *(round.number, round.start, round.result, named, own),
        others=len(round.participants) - len(named),
        share=own[0].count * len(round.updates) / total if own else 0,
        summed=any(update.kind == "gradient" for update in round.updates),
    )


def seen_rounds(rounds: Sequence[Round], name: ViewName, client: str) -> Sequence[Round]:
    """Cut down before anything else is made of them, so that nothing refers to the rest."""
    # Without the others' updates, a round that was discarded shows nothing.
    if name == "participant":
        return [as_participant(round, client) for round in effective(rounds)]
    if name == "aggregate":
        return [replace(round, updates=()) for round in effective(rounds)]
    return rounds if name == "server" else ()


def as_weights(rounds: Sequence[Round], layout: Layout, recipe: Recipe | None) -> tuple[Round, ...]:
    """Each gradient as the local model that one step along it gives.

    Without a `recipe`, the step is as long as the one that the global model took.
    """

    def model(round: Round, update: Update) -> Weights:
        start, gradient = round.start(), update.load()
        rate = recipe.in_round(round.number).learning_rate if recipe else None
        step = rate or _fitted_step(start, round.result(), gradient)
        return layout.tied(start | {name: start[name] - step * g for name, g in gradient.items()})

    def converted(round: Round, update: Update) -> Update:
        if update.kind == "weights":
            return update
        load = partial(model, round, update)
        return Update(update.client, update.count, load, stage=update.stage)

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
