"""What the canaries prove about epsilon, beside what was claimed."""

from collections import Counter
from collections.abc import Sequence

from cia_cli.base.hashing import derive_seed
from cia_cli.core.truth import CANARIES
from cia_cli.kinds.audit.assessment import Assessment, delta_for
from cia_cli.schema.documents.defences import EpsilonBound, claim_of
from cia_cli.sources.run_case import RunCase
from cia_cli.stats import epsilon
from cia_cli.training.gradient_canaries import observed_gradients, sampling

_CONFIDENCE = 0.95


def bound_epsilon(case: RunCase, assessments: Sequence[Assessment]) -> EpsilonBound | None:
    """By the widest view's strongest attack, and by the plainest ones, which suit wrong labels."""
    rows = case.rows(*CANARIES)
    if not (len(rows) and assessments):
        return None
    unclaimed = None, delta_for(case), None
    claimed, delta, claim = claim_of(case.defences, case.declared_defences) or unclaimed
    widest, level = assessments[-1], (1 - _CONFIDENCE) / 2
    plain = (each for each in widest.membership if each.spec.cost == "low")
    tried = {widest.strongest, *(each for each in plain if not each.spec.granted)}
    scores = [each.answer[rows] for each in tried]
    of_records = epsilon.from_scores(scores, case.truth.role[rows] == "planted", delta, level)
    of_gradients = _from_gradients(case, delta, level)
    lower = max(of_records, of_gradients or 0)
    return EpsilonBound(
        lower=lower,
        claimed=claimed,
        claim=claim,
        delta=delta,
        confidence=_CONFIDENCE,
        refuted=claimed is not None and lower > claimed,
        canaries=len(rows),
        from_records=of_records,
        from_gradients=of_gradients,
    )


def _from_gradients(case: RunCase, delta: float, level: float) -> float | None:
    """For the client that trains most often. A scenario draws its batches otherwise."""
    if case.plan is None or (plan := case.plan()).scenario or not plan.defences.learners:
        return None
    turns = Counter(client for clients in plan.schedule for client in clients)
    client = max(plan.defences.learners, key=turns.__getitem__)
    learner = plan.defences.learners[client]
    with case.runtime.seeded(derive_seed(case.profile.attack.seed, "gradient canaries")):
        mu = epsilon.separation(*observed_gradients(learner, case.runtime), level / 2)
        rate, batches = sampling(learner, len(plan.holdings[client]), level / 2)
    by_batch = plan.profile.federation.protocol == "sgd"
    steps = turns[client] * (1 if by_batch else batches * plan.profile.training.local_epochs)
    return epsilon.composed(mu, rate, steps, delta)
