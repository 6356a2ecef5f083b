"""Finding little must have a cause, if a rehearsal at the clients' real size finds much."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import stats

from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.rehearsal import plausible_recipes, rehearsed_scores, spare_rows
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Problem
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, Mark, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.training.defences import Defences

_MOST_REHEARSED = 1000
_LITTLE_AUC, _MUCH_AUC, _MUCH_TPR = 0.62, 0.75, 0.3


def unexplained_shortfall(
    assessment: Assessment, result: AdversaryResult, shown: frozenset[Mark]
) -> Iterator[Problem]:
    """For the widest view of the rounds, where its control was found and those marks show."""
    case, view = assessment.case, assessment.name
    highest_auc = max(trial.auc.high for trial in result.tried)
    highest_tpr = max((t.rates[0].tpr.high for t in result.tried if t.rates[0].tpr), default=1)
    if highest_auc > _LITTLE_AUC and highest_tpr > 0.5:
        return
    spec = next(a.spec for a in assessment.membership if a.spec.name == result.control.method)
    believed = [n for n, each in installed().of_kind(Defence).items() if shown >= set(each.marks)]
    defences = Defences.of(case.profile, filter(believed.__contains__, case.profile.defence))
    real, spare = _crowd(case, view), min(len(spare_rows(case)) // 2, _MOST_REHEARSED)
    size = min(real // (1 if view == "server" else 2), spare // 2) or 1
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
        yield Problem(
            cause=found or "far fewer members are found than in a rehearsal",
            advice=f"A rehearsal at the clients' size finds about {tpr:.0%} in one round. Check "
            "that --members trained this run, that --model and --preprocess are exactly those that "
            "did, and each update's count. Declare any defence with --defence, and the recipe "
            "with --set training.KEY=VALUE.",
        )


def _crowd(case: RunCase, view: ViewName) -> int:
    """How many records are mixed in one update, as that view has it."""
    counts = [[update.count for update in marker.updates] for marker in case.run.markers]
    members, present = int(case.truth.member.sum()), len(case.run.markers[-1].participants)
    if view != "server":
        return int(max(members * present // max(len(case.truth.clients), 1), *map(sum, counts), 2))
    holders = len(np.unique(case.truth.owner[case.truth.member]))
    holders = holders if case.truth.owners_known else len(case.truth.clients)
    # A member is likelier to be in a large client.
    sizes = np.concatenate(counts)
    return int(max(members / holders, np.square(sizes).sum() / sizes.sum()))
