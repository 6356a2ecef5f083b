"""What a claimed epsilon promises, and what the canaries prove about it."""

from collections import Counter
from collections.abc import Sequence

from cia_cli.base.hashing import derive_seed
from cia_cli.core.truth import CANARIES
from cia_cli.kinds.audit.assessment import Assessment, delta_for
from cia_cli.schema.documents.defences import Claim, EpsilonBound, claim_of
from cia_cli.sources.run_case import RunCase
from cia_cli.stats import epsilon
from cia_cli.stats.caps import Curve, largest_group, tpr_cap
from cia_cli.training.gradient_canaries import observed_gradients, sampling

_CONFIDENCE = 0.95


def bound_epsilon(case: RunCase, assessments: Sequence[Assessment]) -> EpsilonBound | None:
    """None if there is neither a claim nor a canary."""
    canaries = len(case.rows(*CANARIES)) if assessments else 0
    made = claim_of(case.defences, case.declared_defences)
    if not (canaries or made):
        return None
    claimed, delta, claim = made or (None, delta_for(case), None)
    level = (1 - _CONFIDENCE) / 2
    of_records = _from_records(case, assessments[-1], delta, level) if canaries else 0
    of_gradients = _from_gradients(case, delta, level) if canaries else None
    lower = max(of_records, of_gradients or 0)
    cap, cap_rows = _cap(case, made) if made else (None, 1)
    return EpsilonBound(
        lower=lower,
        claimed=claimed,
        claim=claim,
        delta=delta,
        confidence=_CONFIDENCE,
        refuted=claimed is not None and lower > claimed,
        canaries=canaries,
        from_records=of_records,
        from_gradients=of_gradients,
        tpr_cap=cap,
        cap_rows=cap_rows,
    )


def _cap(case: RunCase, claim: Claim) -> tuple[float, int]:
    """The accountant's, with the rows that it is for. Otherwise the claim's pair gives it."""
    for known in (use.guarantee for use in case.defences):
        if known and known.tpr_cap is not None and known.epsilon == claim.epsilon:
            return known.tpr_cap, known.cap_rows
    rows = largest_group(case.dataset.people, case.truth.member)
    return tpr_cap([Curve.of_pair(claim.epsilon, claim.delta)], rows), rows


def _from_records(case: RunCase, widest: Assessment, delta: float, level: float) -> float:
    """By the widest view's strongest attack, and by the plainest ones, which suit wrong labels."""
    rows = case.rows(*CANARIES)
    plain = (each for each in widest.membership if each.spec.cost == "low")
    tried = {widest.strongest, *(each for each in plain if not each.spec.granted)}
    scores = [each.answer[rows] for each in tried]
    return epsilon.from_scores(scores, case.truth.role[rows] == "planted", delta, level)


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
