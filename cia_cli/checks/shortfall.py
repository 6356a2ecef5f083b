"""Finding little must have a cause, if a rehearsal at the clients' real size finds much."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import stats

from cia_cli.checks.base import Inspection, check
from cia_cli.checks.marks import Marks
from cia_cli.kinds.audit.rehearsal import plausible_recipes, rehearsed_scores, spare_rows
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.training.defences import Defences

_MOST_REHEARSED = 1000
# Far enough apart that a correct recording seldom falls short by chance, or by a guessed recipe.
_LITTLE_AUC, _MUCH_AUC, _MUCH_TPR = 0.62, 0.75, 0.3


@check(reads="weights")
def unexplained_shortfall(inspection: Inspection) -> Iterator[Premise]:
    """For the widest view of the rounds, where its control was found."""
    widest = [each for each in inspection.assessments if each.name != "model"][-1:]
    is_handed_over = inspection.case.profile.records.members
    if not (widest and is_handed_over and inspection.case.run.has_all_rounds):
        return
    assessment, case, view = widest[0], widest[0].case, widest[0].name
    result, marks = inspection.findings.adversary(view), Marks.of(case)
    shown, failed = marks.borne_out, any(each.status == "failed" for each in case.premises)
    # Noise depends on a client's size and steps, so a smaller rehearsal cannot stand in for it.
    if result.control.outcome != "found" or failed or marks.undeclared or "noisy" in shown:
        return
    highest_auc = max(trial.auc.high for trial in assessment.trials.values())
    tprs = (trial.rates[0].tpr for trial in assessment.trials.values())
    highest_tpr = max((tpr.high for tpr in tprs if tpr), default=1)
    if highest_auc > _LITTLE_AUC and highest_tpr > 0.5:
        return
    spec = next(a.spec for a in assessment.membership if a.spec.name == result.control.method)
    believed = [n for n, each in installed().of_kind(Defence).items() if shown >= set(each.marks)]
    defences = Defences.of(case.profile, filter(believed.__contains__, case.profile.defence))
    real, spare = _crowd(case, view), min(len(spare_rows(case)) // 2, _MOST_REHEARSED)
    size = max(min(real // (1 if view == "server" else 2), spare // 2), 2)
    expected = []
    for options in plausible_recipes(case):
        if (scores := rehearsed_scores(case, spec, 2, size, options, defences)) is None:
            return
        members, outsiders = scores
        # A record's trace fades with the root of the number that it is mixed with, and with the
        # number itself beside the errors of a compression.
        fading = min(size * (1 if view == "server" else 2) / real, 1) ** (1 if shown else 0.5)
        z = fading * (members - outsiders.mean()) / max(outsiders.std(), 1e-12)
        ends = stats.norm.cdf(z / math.sqrt(2)), stats.norm.cdf(z - stats.norm.isf(RATES[0]))
        expected.append([each.mean() for each in ends])
    area, tpr = np.min(expected, axis=0)
    if (area > _MUCH_AUC and highest_auc <= _LITTLE_AUC) or tpr > max(_MUCH_TPR, 2 * highest_tpr):
        found = "nothing ties the members to the run" if highest_auc <= _LITTLE_AUC else ""
        yield Premise.of(
            "members",
            "failed",
            found or "far fewer members are found than in a rehearsal",
            f"A rehearsal at the clients' size finds about {tpr:.0%} in one round. Check "
            "that --members trained this run, that --model and --preprocess are exactly those that "
            "did, and each update's count. Declare any defence with --defence, and the recipe "
            "with --set training.KEY=VALUE.",
        )


def _crowd(case: RunCase, view: ViewName) -> int:
    """How many records are mixed in one update, as that view has it."""
    counts = [[update.count for update in marker.updates] for marker in case.run.markers]
    members, present = int(case.truth.member.sum()), len(case.run.markers[-1].participants)
    if view != "server":
        share = present / len(case.truth.clients) if present else 1
        return int(max(members * share, *map(sum, counts), 2))
    holders = len(np.unique(case.truth.owner[case.truth.member]))
    holders = holders if case.truth.owners_known else len(case.truth.clients)
    # A member is likelier to be in a large client.
    sizes = np.concatenate(counts)
    return int(max(members / holders, np.square(sizes).sum() / sizes.sum()))
