"""Is a claimed epsilon what the training did? Evidence can refute that, and never shows it."""

from collections.abc import Iterator

from cia_cli.checks.base import Inspection, check
from cia_cli.checks.marks import Marks
from cia_cli.models.bases import is_public
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.profile import Profile
from cia_cli.stats.caps import auc_cap
from cia_cli.verdict.leaks import beats_chance

_MEND = "Check the clipping, the noise and the sampling of the training against its accountant."


@check()
def epsilon_holds(inspection: Inspection) -> Iterator[Premise]:
    case, claim = inspection.case, inspection.findings.claim
    asked = [limit.value for limit in inspection.limits if limit.field == "epsilon"]
    if flaw := case.privacy_flaw:
        cause = f"no epsilon holds for this model: {flaw}"
        yield Premise.of("privacy", "failed", cause, "Change the model, and train it again.")
    if not (claim or asked):
        return
    for cause in _contradictions(inspection, claim.epsilon if claim else asked[0]):
        yield Premise.of("privacy", "failed", cause, _MEND)
    if claim and claim.delta * (members := case.truth.member.sum()) >= 1:
        cause = f"a delta of {claim.delta:g} allows that some of {members:,} records are given away"
        yield Premise.of("privacy", "open", cause, f"Train with a delta under {1 / members:.1g}.")
    if (simulation := case.run.manifest.simulation) is None:
        cause = "what was handed over cannot show the clipping or the sampling of the training"
        yield Premise.of("privacy", "open", cause)
    elif claim is None:
        cause = "it was trained by cia, with no defence that has an epsilon"
        yield Premise.of("privacy", "failed", cause, "Train with --defence dp-sgd.")
    elif simulation.secret_noise and (doubt := doubt_of_start(case.profile)):
        yield doubt
    elif simulation.secret_noise:
        promise = f"an epsilon of {claim.epsilon:.3g} at delta {claim.delta:g}"
        cause = f"it was trained by cia to {promise}, with secret noise"
        yield Premise.of("privacy", "known", cause)
    else:
        cause = "its noise was drawn from a seed, and whoever knows that can take it off again"
        yield Premise.of("privacy", "open", cause, "Train again without a seed.")


def doubt_of_start(profile: Profile) -> Premise | None:
    """Noise protects nothing that the first model has already learnt."""
    if profile.model.base is None or is_public(profile.model.base):
        return None
    cause = "it began from weights of your own, and no epsilon covers what those had learnt"
    return Premise.of("privacy", "open", cause, "The members must never have trained them.")


def _contradictions(inspection: Inspection, epsilon: float) -> Iterator[str]:
    case, findings = inspection.case, inspection.findings
    if findings.epsilon and findings.epsilon.lower > epsilon:
        yield f"canaries show that epsilon is at least {findings.epsilon.lower:.3g}"
    # A person's other rows, or non-members from elsewhere, give away more than one record does.
    alone = case.dataset.groups is None and not (findings.blind and findings.blind.sets_differ)
    trials = [trial for adversary in findings.adversaries for trial in adversary.tried]
    if alone and (found := max((t.empirical_epsilon for t in trials), default=0)) > epsilon:
        yield f"the attacks find as much as an epsilon of {found:.3g} would allow"
    areas = (trial.auc.low for trial in trials if beats_chance(findings, trial))
    is_single = alone and findings.epsilon and findings.epsilon.cap_rows == 1
    if is_single and (area := max(areas, default=0)) > auc_cap(epsilon, findings.delta):
        yield f"an attack has an AUC of at least {area:.2f}, which that epsilon rules out"
    recorded = case.run.manifest.recording and "weights" in case.offers
    if recorded and "noisy" not in Marks.of(case).possible:
        yield "the recorded changes of the model show no noise"
