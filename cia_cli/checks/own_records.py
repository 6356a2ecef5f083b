"""With more records of its own, an attacker reads a change better. A pass allows for that."""

from collections.abc import Iterator

from scipy.stats import norm

from cia_cli.checks.base import Inspection, check
from cia_cli.kinds.audit.effort import for_more_own
from cia_cli.schema.documents.audit import Trial
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.case import reads_change
from cia_cli.sources.published import ENOUGH_OWN
from cia_cli.verdict.limits import Limit

# A member's z-score grows as this power of the own records. The benchmark's LoRA shows 0.26.
_GROWTH = 0.3


@check(reads="change")
def enough_own_records(inspection: Inspection) -> Iterator[Premise]:
    case = inspection.case
    if (remedy := for_more_own(case)) is None:
        return
    own = len(case.truth.rows("fit", member=False))
    holders = (each for each in inspection.assessments if each.name == "model")
    trials = [t for each in holders for a, t in each.trials.items() if reads_change(a.spec)]
    for limit in inspection.limits_on("model"):
        most = max((_grown(t, limit, (ENOUGH_OWN / own) ** _GROWTH) for t in trials), default=0)
        if most > limit.value:
            cause = (
                f"the attacker had only {own:,} records of its own, and {limit.name} "
                f"could reach {most:.2f} with {ENOUGH_OWN:,}"
            )
            yield Premise.of("power", "open", cause, remedy, adversaries=("model",))


def _grown(trial: Trial, limit: Limit, factor: float) -> float:
    """The limit's figure, were members so many times as far from the others."""
    if limit.field == "auc":
        return float(norm.cdf(factor * norm.ppf(trial.auc.high)))
    if limit.field not in ("tpr", "site") or limit.rate is None:
        return 0
    # Where a few members stand far out, the TPR shows more than the AUC does.
    threshold, tprs = (
        norm.isf(limit.rate),
        (at.tpr for at in trial.rates if at.fpr_target == limit.rate),
    )
    distances = [
        2**0.5 * norm.ppf(trial.auc.high),
        *(threshold + norm.ppf(t.value) for t in tprs if t),
    ]
    return float(norm.cdf(factor * max(distances) - threshold))
