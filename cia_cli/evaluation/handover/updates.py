"""Are the updates what their kind says? Their mean must point along the round's result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cia_cli.base.errors import listed
from cia_cli.core.stream import Loader, Round, Update
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.audit import Problem
from cia_cli.schema.specs import ViewName

_ROUNDS, _CLIENTS, _ENTRIES = 3, 50, 20_000
_ALONG, _CERTAIN = 0.1, 0.98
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
_SAID = {"weights": _LOCAL, "gradient": _GRADIENT}


@dataclass(frozen=True)
class _Sample:
    """The same entries of a round's tensors, as vectors."""

    start: Tensor
    moved: Tensor
    updates: Tensor
    shares: Tensor
    clients: tuple[str, ...]

    @classmethod
    def of(cls, round: Round, layout: Layout) -> "_Sample":
        updates = round.updates[:_CLIENTS]
        names = [name for name in updates[0].load() if name in layout.trained]

        def vector(weights: Weights) -> Tensor:
            # A prime stride does not keep to one column.
            parts = (weights[name].flatten() for name in names if name in weights)
            return torch.cat(
                [p[:: 1 if len(p) < _ENTRIES else 13][:_ENTRIES] for p in parts]
            ).double()

        start, counts = vector(round.start()), torch.tensor([u.count for u in updates]).double()
        sent = torch.stack([vector(update.load()) for update in updates])
        clients = tuple(update.client for update in updates)
        return cls(start, vector(round.result()) - start, sent, counts / counts.sum(), clients)

    def changes(self, reading: Reading) -> Tensor:
        return reading.of_start * self.start + reading.of_update * self.updates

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
    if not stored or not {*stored[0].updates[0].load()} & {*layout.trained}:
        return rounds, [], []
    try:
        samples = [_Sample.of(stored[place], layout) for place in places]
    except RuntimeError:
        return rounds, [], []  # The clients send different tensors, so there is no mean.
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
        return _reread(rounds, best, samples[0]), [note], list(_problems(samples, best, 1))
    along = agreement[said] if best is said or agreement[said] > 2 * _ALONG else 0
    return rounds, [], list(_problems(samples, said, along))


def _problems(samples: Sequence[_Sample], reading: Reading, along: float) -> Iterator[Problem]:
    twins = [len(each.updates) > 1 and len(each.updates.unique(dim=0)) == 1 for each in samples]
    if 2 * sum(twins) > len(samples):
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


def _reread(rounds: tuple[Round, ...], reading: Reading, sample: _Sample) -> tuple[Round, ...]:
    ratio = float(sample.moved.norm() / (sample.shares @ sample.changes(reading)).norm())
    scale = 1 if reading.of_start else ratio

    def local(start: Loader, sent: Loader) -> Weights:
        first = start()
        floats = {n: t for n, t in sent().items() if n in first and t.is_floating_point()}
        changes = {
            n: reading.of_start * first[n] + reading.of_update * t for n, t in floats.items()
        }
        return first | {name: first[name] + scale * change for name, change in changes.items()}

    def reread(round: Round, update: Update) -> Update:
        return replace(update, load=partial(local, round.start, update.load), kind="weights")

    return tuple(replace(r, updates=tuple(reread(r, u) for u in r.updates)) for r in rounds)
