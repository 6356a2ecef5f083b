"""What an attack should find at the clients' real size, going by a rehearsal of one round."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from cia_cli.kinds.audit.rehearsal import plausible_recipes, rehearsed_scores, spare_rows
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.specs import Spec, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.training.defences import Defences

_MOST_REHEARSED = 1000
# The same records are in the way in each round, so this share of the noise does not average out.
_LASTING_NOISE = 0.15


class Expected(NamedTuple):
    auc: float
    tpr: float
    """At the first of the `RATES`."""


def at_real_size(
    case: RunCase, spec: Spec, defences: Defences, is_compressed: bool = False, rounds: float = 1
) -> Expected | None:
    """The least under any plausible recipe, for a record that trains in so many `rounds`.

    None if the rehearsal could not be trained.
    """
    mixed = 1 if spec.view == "server" else 2
    real, spare = _crowd(case, spec.view), min(len(spare_rows(case)) // 2, _MOST_REHEARSED)
    size = max(min(real // mixed, spare // 2), 2)
    # A record's trace fades with the root of the number that it is mixed with, and with the
    # number itself beside the errors of a compression.
    fading = min(size * mixed / real, 1) ** (1 if is_compressed else 0.5)
    growth = math.sqrt(rounds / (1 + _LASTING_NOISE * (rounds - 1)))
    expected = []
    for options in plausible_recipes(case):
        if (scores := rehearsed_scores(case, spec, 2, size, options, defences)) is None:
            return None
        members, outsiders = scores
        z = fading * (members - outsiders.mean()) / max(outsiders.std(), 1e-12)
        # The members' own noise does not grow with the rounds.
        z += (growth - 1) * z.mean()
        ends = stats.norm.cdf(z / math.sqrt(2)), stats.norm.cdf(z - stats.norm.isf(RATES[0]))
        expected.append([each.mean() for each in ends])
    return Expected(*np.min(expected, axis=0).tolist())


def rounds_of_a_client(case: RunCase) -> float:
    turns = sum(len(marker.participants) for marker in case.run.markers)
    return max(turns / max(len(case.truth.clients), 1), 1) if turns else len(case.rounds)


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
