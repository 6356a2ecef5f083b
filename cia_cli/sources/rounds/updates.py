"""Are the updates what their kind says? Their mean must point along the round's result."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from cia_cli.base.errors import listed
from cia_cli.core.stream import Loader, Round, Update
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.premises import ON_ROUNDS, Caveat, Premise
from cia_cli.schema.manifest import UpdateKind
from cia_cli.sources.rounds.sample import Reading, Sample, samples_of, without_idle

# Cosines between the updates' mean and the result. From the second on, a reading is taken as true.
_ALONG, _CERTAIN = 0.1, 0.98
# The same for their median, which updates that are stale or reversed leave near zero or below it.
_ROBUSTLY = 0.5
# Under a server's noise, a true direction still stands out by this many standard errors.
_ABOVE_NOISE = 4
_SAID = {"weights": Reading.LOCAL, "gradient": Reading.GRADIENT, "difference": Reading.DIFFERENCE}
_ALL_ALIKE = Premise(
    name="view",
    status="failed",
    cause="the clients' updates are all the same",
    remedy="Record each client's own model after its training, and not the global one.",
    adversaries=ON_ROUNDS,
)
Checked = tuple[tuple[Round, ...], list[Caveat], list[Premise]]
"""The rounds to attack, a word on each change to them, and what is wrong with them."""


def checked_updates(rounds: tuple[Round, ...], layout: Layout, at_server: bool) -> Checked:
    """The rounds are corrected only where that is certain.

    A recorder `at_server` cannot have mixed them up, so its results need not show their kind.
    """
    if not (samples := samples_of(rounds, layout)):
        return rounds, [], []
    said = _SAID[next(update.kind for round in rounds for update in round.updates)]
    agreement = {
        reading: float(np.median([sample.agreement(reading) for sample in samples]))
        for reading in (said, *Reading)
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
        return corrected, [Caveat.of("updates-reread", note)], list(_problems(samples, best, 1))
    along = agreement[said] if best is said or agreement[said] > 2 * _ALONG else 0
    if np.median([sample.robust_agreement(said) for sample in samples]) > _ROBUSTLY:
        along = 1
    rounds = _reread(rounds, ("difference",), Reading.DIFFERENCE, 1)
    is_as_said = said is not Reading.LOCAL or samples[0].are_models
    if at_server and is_as_said and agreement[said] > -_ALONG:
        return rounds, [], [_ALL_ALIKE] * _are_alike(samples)
    return rounds, [], list(_problems(samples, said, along))


def _are_alike(samples: Sequence[Sample]) -> bool:
    twins = [len(each.updates) > 1 and len(each.updates.unique(dim=0)) == 1 for each in samples]
    return 2 * sum(twins) > len(samples)


def _problems(samples: Sequence[Sample], reading: Reading, along: float) -> Iterator[Premise]:
    if _are_alike(samples):
        yield _ALL_ALIKE
        return
    if unsent := sorted(set.intersection(*({*e.unsent} for e in samples))):
        cause = f"the global model changes in {listed(unsent, 3)}, and no update does"
        remedy = "Record all that the server gets from each client."
        yield Premise.of("view", "failed", cause, remedy, adversaries=("server",))
    if along < min(_ALONG, _ABOVE_NOISE / math.sqrt(len(samples[0].start))):
        cause = "the updates do not point along the rounds' results"
        remedy = "Check their sign and kind, and that each is recorded in its own round."
    elif wrong := set.intersection(*(_subtracted(each, reading) for each in samples)):
        cause = f"the updates of {listed(sorted(wrong))} have the wrong sign"
        remedy = "Record what the server got from each client."
    else:
        return
    yield Premise.of("view", "failed", cause, remedy, adversaries=ON_ROUNDS)


def _subtracted(sample: Sample, reading: Reading) -> set[str]:
    """The clients whose change has a clearly negative weight in the result."""
    if (weights := sample.shares_in_result(reading)) is None:
        return set()
    negative = weights < -0.2 * sample.shares * weights.abs().sum()
    return {client for client, wrong in zip(sample.clients, negative, strict=True) if wrong}


def _reread(
    rounds: tuple[Round, ...], kinds: Container[str], reading: Reading, scale: float
) -> tuple[Round, ...]:
    """With the updates of those `kinds` as local models."""

    def local(start: Loader, sent: Loader) -> Weights:
        first, of_start, of_update = start(), reading.of_start, reading.of_update
        floats = without_idle(first, sent())
        changes = {name: of_start * first[name] + of_update * t for name, t in floats.items()}
        return first | {name: first[name] + scale * change for name, change in changes.items()}

    def reread(round: Round, update: Update) -> Update:
        if update.kind not in kinds:
            return update
        return replace(update, load=partial(local, round.start, update.load), kind="weights")

    return tuple(replace(r, updates=tuple(reread(r, u) for u in r.updates)) for r in rounds)
