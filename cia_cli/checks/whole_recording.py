"""Does a recording hold the whole training: from its start, without gaps, and from all clients?"""

from collections.abc import Iterator
from itertools import pairwise

import torch

from cia_cli.checks.base import Inspection, check
from cia_cli.core.weights import Weights
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise
from cia_cli.sources.rounds.sample import Reading, samples_of
from cia_cli.sources.run_case import RunCase

_LEVEL = 0.001
# A gap between rounds, as a share of a round's change. Rounding to 16 bits stays below it.
_GAP = 0.3
# Of the change where all clients agree. Means, medians and optimisers leave none against them.
_CONTRARY = 0.005
# The median entry over the root of the mean square: 1 for signs, and 0.67 for a normal change.
_LIKE_SIGNS = 0.9


@check(reads="weights")
def whole_recording(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    if not any(each.name in ON_ROUNDS for each in inspection.tested):
        return
    adds_noise, first = case.recipe.defences.act_in("release"), case.rounds[0]
    has_mean = case.run.has_all_updates and all(round.updates for round in case.rounds)
    if not has_mean and (adds_noise or _moves_by_signs(case)):
        cause = "the server changes the mean of the updates, and the run lacks the mean that it got"
        remedy = (
            "Keep every update. If the server sees only their mean, record that as each round's "
            "one update."
        )
        yield Premise.of("view", "open", cause, remedy, adversaries=("aggregate",))
    if not (case.run.manifest.recording and case.run.has_all_rounds):
        return
    if _knows_members(case, first.start()):
        cause = "the first recorded model already knows the members, so earlier rounds are missing"
        remedy = "Record the training from its first round."
        yield Premise.of("view", "open", cause, remedy, adversaries=ON_ROUNDS)
    for before, after in pairwise(case.rounds):
        start, result = before.start(), before.result()
        if _change(case, result, after.start()).norm() > _GAP * _change(case, start, result).norm():
            cause = f"round {after.number} does not start from the result of the one before"
            remedy = "Record every round, with the model that the clients get next as its result."
            yield Premise.of("view", "open", cause, remedy, adversaries=ON_ROUNDS)
            break
    if not (adds_noise or case.profile.records.site) and _contradicts_updates(case):
        cause = "the first round's result holds more than its recorded updates"
        remedy = (
            "Record every client, from the first round on. If one site recorded alone, name it "
            "with --site. If the server adds noise, declare that with --defence."
        )
        yield Premise.of("view", "open", cause, remedy, adversaries=("server",))


def _change(case: RunCase, start: Weights, end: Weights) -> torch.Tensor:
    return torch.cat([(end[name] - start[name]).flatten().float() for name in case.layout.trained])


def _moves_by_signs(case: RunCase) -> bool:
    """As the first step of FedAdam does. The sum of several clients' changes does not."""
    sizes = _change(case, case.rounds[0].start(), case.rounds[0].result()).abs()
    return bool((sizes := sizes[sizes > 0]).median() > _LIKE_SIGNS * sizes.square().mean().sqrt())


def _knows_members(case: RunCase, model: Weights) -> bool:
    rows = case.rows("evaluate", "calibrate")
    return case.chance_of(-case.signals.losses(model, case.dataset.records[rows]), rows) < _LEVEL


def _contradicts_updates(case: RunCase) -> bool:
    """In the first round, where a server's momentum has no part yet."""
    if len((first := case.rounds[0]).updates) < len(first.participants) or not first.updates:
        return False
    (sample,) = samples_of([first], case.layout)
    if len(sample.clients) < len(first.updates) or first.updates[0].kind != "weights":
        return False
    signs = sample.changes(Reading.LOCAL).sign()
    along = (sample.moved * signs[0])[(signs == signs[0]).all(dim=0)]
    return bool(-along.clamp_max(0).sum() > _CONTRARY * along.abs().sum())
