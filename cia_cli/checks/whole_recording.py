"""Does a recording hold the whole training: from its start, without gaps, and from all clients?"""

from collections.abc import Iterator
from itertools import pairwise

import torch

from cia_cli.checks.base import Inspection, check
from cia_cli.core.stream import Round, effective
from cia_cli.core.weights import Weights
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise
from cia_cli.sources.rounds.sample import UNEXPLAINED, Reading, Sample
from cia_cli.sources.run_case import RunCase

_LEVEL = 0.001
# A gap between rounds, as a share of a round's change. Rounding to 16 bits stays below it.
_GAP = 0.3
# Of the change where all clients agree. Means, medians and optimisers leave none against them.
_CONTRARY = 0.005
# What rounding left of the first result, it may leave so many times over as the weights grow.
_ROUNDINGS = 4
# The median entry over the root of the mean square: 1 for signs, and 0.67 for a normal change.
_LIKE_SIGNS = 0.9


@check(reads="weights")
def whole_recording(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    if not any(each.name in ON_ROUNDS for each in inspection.tested):
        return
    recording, adds_noise = case.run.manifest.recording, case.recipe.defences.act_in("release")
    at_server = bool(recording and recording.at_server)
    has_mean = case.run.has_all_updates and all(
        r.updates or r.mean or r.discarded for r in case.rounds
    )
    if not has_mean and (adds_noise or _moves_by_signs(case) or (recording and case.received)):
        cause = "the server changes the mean of the updates, and the run lacks the mean that it got"
        remedy = (
            "Keep every update. If the server sees only their mean, record that as each round's "
            "one update."
        )
        yield Premise.of("view", "open", cause, remedy, adversaries=("aggregate",))
    if not (recording and case.run.has_all_rounds):
        return
    if _knows_members(case, case.rounds[0].start()):
        cause = "the first recorded model already knows the members, so earlier rounds are missing"
        remedy = "Record the training from its first round."
        yield Premise.of("view", "open", cause, remedy, adversaries=ON_ROUNDS)
    if at_server:
        return
    if number := _first_gap(case):
        cause = f"round {number} does not start from the result of the one before"
        remedy = "Record every round, with the model that the clients get next as its result."
        yield Premise.of("view", "open", cause, remedy, adversaries=ON_ROUNDS)
    if not (adds_noise or case.profile.records.site) and (number := _lacking_updates(case)):
        cause = f"the result of round {number} holds more than its recorded updates"
        remedy = (
            "Record every client in every round. If one site recorded alone, name it with --site. "
            "If the server adds noise, declare that with --defence."
        )
        yield Premise.of("view", "open", cause, remedy, adversaries=("server",))


def _change(case: RunCase, start: Weights, end: Weights) -> torch.Tensor:
    return torch.cat([(end[name] - start[name]).flatten().float() for name in case.layout.trained])


def _moves_by_signs(case: RunCase) -> bool:
    """As the first step of FedAdam does. The sum of several clients' changes does not."""
    first = effective(case.rounds)[0]
    sizes = _change(case, first.start(), first.result()).abs()
    return bool((sizes := sizes[sizes > 0]).median() > _LIKE_SIGNS * sizes.square().mean().sqrt())


def _knows_members(case: RunCase, model: Weights) -> bool:
    rows = case.rows("evaluate", "calibrate")
    return case.chance_of(-case.signals.losses(model, case.dataset.records[rows]), rows) < _LEVEL


def _first_gap(case: RunCase) -> int | None:
    """A server may also go back to an earlier model, which is no gap."""
    usual = effective(case.rounds)[0]
    for place, (before, after) in enumerate(pairwise(case.rounds)):
        usual, start = usual if before.discarded else before, after.start()
        most = _GAP * _change(case, usual.start(), usual.result()).norm()
        earlier = before.result, *(round.start for round in case.rounds[place::-1])
        if all(_change(case, load(), start).norm() > most for load in earlier):
            return after.number
    return None


def _lacking_updates(case: RunCase) -> int | None:
    """The number of a round whose result shows a client that was not recorded."""
    rounds = effective(case.rounds)
    if not any(round.updates for round in rounds):
        return None
    if unnamed := [round.number for round in rounds if not round.participants]:
        return unnamed[0]
    # In the first round, a server's momentum has no part yet.
    if (first := _sample(case, rounds[0])) and _contradicts(first):
        return rounds[0].number
    if not first or first.shares_in_result(Reading.LOCAL) is None:
        return None
    fewer = (
        pair for pair in pairwise(rounds) if len(pair[1].participants) < len(case.truth.clients)
    )
    return next((now.number for last, now in fewer if _is_no_sum(case, last, now, first)), None)


def _is_no_sum(case: RunCase, before: Round, round: Round, first: Sample) -> bool:
    """For a server that added up the `first` round. Momentum is a sum of what came `before`."""
    if not (now := _sample(case, round)):
        return False
    # It may trim the mean of more clients than that, or weigh each entry by who has it.
    is_alike = len(now.clients) <= len(first.clients) and not any(u.submodel for u in round.updates)
    rounding = first.fitted(first.changes(Reading.LOCAL))[1] * first.moved.norm()
    most = max(UNEXPLAINED, float(_ROUNDINGS * rounding / now.moved.norm()))
    if now.fitted(changes := now.changes(Reading.LOCAL))[1] <= most:
        return False
    if not ((is_alike or _contradicts(now)) and (last := _sample(case, before))):
        return False
    remembered = last.moved, last.shares @ last.changes(Reading.LOCAL), now.start
    return last.start.shape == now.start.shape and now.fitted(changes, *remembered)[1] > most


def _sample(case: RunCase, round: Round) -> Sample | None:
    """None unless it has the local models of all who took part."""
    if not (round.updates and round.updates[0].kind == "weights"):
        return None
    sample = Sample.of(round, case.layout)
    return sample if len(sample.clients) == len(round.participants) else None


def _contradicts(sample: Sample) -> bool:
    signs = sample.changes(Reading.LOCAL).sign()
    along = (sample.moved * signs[0])[(signs == signs[0]).all(dim=0)]
    return bool(-along.clamp_max(0).sum() > _CONTRARY * along.abs().sum())
