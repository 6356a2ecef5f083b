"""Are the updates what their kind says? Their mean must point along the round's result."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from cia_cli.base.errors import listed
from cia_cli.core.stream import Loader, Round, Update
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.audit import Problem
from cia_cli.schema.manifest import UpdateKind
from cia_cli.schema.specs import ViewName

_ROUNDS, _CLIENTS, _ENTRIES = 3, 50, 20_000
_ALONG, _CERTAIN, _ROUNDING = 0.1, 0.98, 1e-4
# Under a server's noise, a true direction still stands out by this many standard errors.
_ABOVE_NOISE = 4
_VIEWS: tuple[ViewName, ...] = ("participant", "aggregate", "server")


@dataclass(frozen=True)
class Reading:
    """A client's change is `of_start` x the start + `of_update` x what was recorded."""

    words: str
    of_start: int
    of_update: int


_LOCAL = Reading("local models", -1, 1)
_DIFFERENCE = Reading("local models minus the global one", 0, 1)
_GRADIENT = Reading("gradients, or the global model minus the local ones", 0, -1)
_REVERSED = Reading("local models whose change has the wrong sign", 1, -1)
_SAID = {"weights": _LOCAL, "gradient": _GRADIENT, "difference": _DIFFERENCE}


@dataclass(frozen=True)
class _Sample:
    """The same entries of a round's tensors, as vectors."""

    start: Tensor
    moved: Tensor
    updates: Tensor
    sent: Tensor
    """1 in the entries of the tensors that each client sent, and 0 in the rest."""
    shares: Tensor
    clients: tuple[str, ...]
    unsent: list[str]
    """The tensors that the result changes and no client does."""

    @classmethod
    def of(cls, round: Round, layout: Layout) -> "_Sample":
        updates, first = round.updates[:_CLIENTS], round.start()

        def entries(weights: Weights) -> Weights:
            # A prime stride does not keep to one column.
            parts = {name: weights[name].flatten() for name in layout.trained if name in weights}
            return {
                name: part[:: 1 if len(part) < _ENTRIES else 13][:_ENTRIES].double()
                for name, part in parts.items()
            }

        start, result = entries(first), entries(round.result())
        each_sent = [entries(_without_idle(first, update.load())) for update in updates]
        names = [name for name in start if any(name in each for each in each_sent)]
        unsent = [
            name
            for name in start
            if name not in names and not torch.allclose(start[name], result[name], _ROUNDING)
        ]

        def vector(weights: Weights) -> Tensor:
            parts = [weights.get(name, 0 * start[name]) for name in names]
            return torch.cat(parts) if parts else torch.zeros(1).double()

        values = torch.stack([vector(each) for each in each_sent])
        sent = torch.stack([vector({n: t**0 for n, t in each.items()}) for each in each_sent])
        counts = torch.tensor([update.count for update in updates]).double()
        shares, clients = counts / counts.sum().clamp_min(1e-300), tuple(u.client for u in updates)
        everyone = len(updates) == len(round.participants)
        moved = vector(result) - vector(start)
        return cls(vector(start), moved, values, sent, shares, clients, unsent if everyone else [])

    def changes(self, reading: Reading) -> Tensor:
        return self.sent * (reading.of_start * self.start + reading.of_update * self.updates)

    def agreement(self, reading: Reading) -> float:
        mean = self.shares @ self.changes(reading)
        return float(mean @ self.moved / (mean.norm() * self.moved.norm()).clamp_min(1e-300))

    def against_the_result(self, reading: Reading) -> list[str]:
        """The clients whose change the server subtracted, if it is a sum of them."""
        changes = self.changes(reading).T
        weights = torch.linalg.lstsq(changes, self.moved[:, None], driver="gelsd").solution[:, 0]
        if (changes @ weights - self.moved).norm() > (1 - _CERTAIN) * self.moved.norm():
            return []
        negative = weights < -0.2 * self.shares * weights.abs().sum()
        return [client for client, wrong in zip(self.clients, negative, strict=True) if wrong]


def checked_updates(
    rounds: tuple[Round, ...], layout: Layout
) -> tuple[tuple[Round, ...], list[str], list[Problem]]:
    """The rounds, corrected where that is certain; a word on the correction; and what is wrong."""
    stored = [round for round in rounds if round.updates]
    places = np.unique(np.linspace(0, len(stored) - 1, _ROUNDS).round().astype(int))
    if not stored:
        return rounds, [], []
    samples = [_Sample.of(stored[place], layout) for place in places]
    said = _SAID[stored[0].updates[0].kind]
    agreement = {
        reading: float(np.median([sample.agreement(reading) for sample in samples]))
        for reading in (said, _LOCAL, _DIFFERENCE, _GRADIENT, _REVERSED)
    }
    best = max(agreement, key=agreement.__getitem__)
    if agreement[best] > _CERTAIN > agreement[said]:
        note = (
            f"The updates were recorded as {said.words.partition(',')[0]}, and the rounds' results "
            f"show them to be {best.words}. They are read so here. Correct the recording."
        )
        sample = samples[0]
        ratio = float(sample.moved.norm() / (sample.shares @ sample.changes(best)).norm())
        corrected = _reread(rounds, get_args(UpdateKind), best, 1 if best.of_start else ratio)
        return corrected, [note], list(_problems(samples, best, 1))
    along = agreement[said] if best is said or agreement[said] > 2 * _ALONG else 0
    rounds = _reread(rounds, ("difference",), _DIFFERENCE, 1)
    return rounds, [], list(_problems(samples, said, along))


def _problems(samples: Sequence[_Sample], reading: Reading, along: float) -> Iterator[Problem]:
    twins = [len(each.updates) > 1 and len(each.updates.unique(dim=0)) == 1 for each in samples]
    all_alike = 2 * sum(twins) > len(samples)
    if not all_alike and (unsent := sorted(set.intersection(*({*e.unsent} for e in samples)))):
        yield Problem(
            cause=f"the global model changes in {listed(unsent, 3)}, and no update does",
            advice="Record all that the server gets from each client.",
            views=("server",),
        )
    if all_alike:
        cause = "the clients' updates are all the same"
        advice = "Record each client's own model after its training, and not the global one."
    elif along < min(_ALONG, _ABOVE_NOISE / math.sqrt(len(samples[0].start))):
        cause = "the updates do not point along the rounds' results"
        advice = "Check their sign and kind, and that each is recorded in its own round."
    elif wrong := set.intersection(*({*each.against_the_result(reading)} for each in samples)):
        cause = f"the updates of {listed(sorted(wrong))} have the wrong sign"
        advice = "Record what the server got from each client."
    else:
        return
    yield Problem(cause=cause, advice=advice, views=_VIEWS)


def _without_idle(start: Weights, sent: Weights) -> Weights:
    """Those that are as in the start were filled in from it, or say nothing."""
    return {n: t for n, t in sent.items() if t.is_floating_point() and not t.equal(start[n])}


def _reread(
    rounds: tuple[Round, ...], kinds: Container[str], reading: Reading, scale: float
) -> tuple[Round, ...]:
    """With the updates of those `kinds` as local models."""

    def local(start: Loader, sent: Loader) -> Weights:
        first = start()
        floats = _without_idle(first, sent())
        changes = {
            n: reading.of_start * first[n] + reading.of_update * t for n, t in floats.items()
        }
        return first | {name: first[name] + scale * change for name, change in changes.items()}

    def reread(round: Round, update: Update) -> Update:
        if update.kind not in kinds:
            return update
        return replace(update, load=partial(local, round.start, update.load), kind="weights")

    return tuple(replace(r, updates=tuple(reread(r, u) for u in r.updates)) for r in rounds)
