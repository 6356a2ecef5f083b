"""An embedding's row moves only if its token trained, beyond what weight decay does to all.

So a rare token whose row moved speaks for a record, and one whose row did not speaks against it.
Where the embedding is tied to the head every row moves, and this says nothing.
"""

import numpy as np
from scipy.special import logsumexp

from cia_cli.plugin import AttackContext, Floats, Ints, Records, moved_rows

from .models import Weights

# Tokens that more of the own records hold than this are all taken to be as common.
_COMMON = 8
# The least chance that a member's token left no trace, as when its gradient was tiny.
_MISSED, _SURELY_TRAINED = 0.02, 20
# A training may have cut its texts short, mostly at a power of two.
_SHORTEST_CUT, _CHANCE_OF_A_CUT = 16, 0.02


def log_ratios(
    context: AttackContext, start: Weights, end: Weights, records: Records, own: Records
) -> Floats:
    """For each record: how much likelier its rows' moving is for a member, as a logarithm."""
    if (table := context.signals.embedding) is None:
        return np.zeros(len(records))
    if (moved := moved_rows(start[table], end[table]).numpy()).all() or not moved.any():
        return np.zeros(len(records))
    rows = _firsts(context.signals.rows_read(end, records + own))
    rows, own_rows = rows[: len(records)], rows[len(records) :]
    own_rows = own_rows[own_rows >= 0]
    counts = np.bincount(own_rows, minlength=len(moved))
    # An own record is a non-member, and the others say how common its tokens are.
    levels = np.minimum(counts[own_rows] - 1, _COMMON)
    hits, tries = (np.bincount(levels, w, _COMMON + 1) for w in (moved[own_rows], None))
    by_chance = ((hits + 1) / (tries + 1))[np.minimum(counts, _COMMON)]
    # The commonest tokens surely trained, so they show how often that leaves no trace.
    commonest = np.argsort(-counts)[: min(_SURELY_TRAINED, np.count_nonzero(counts))]
    missed = max(_MISSED, (~moved[commonest]).sum() / max(len(commonest), 1))
    if_member = by_chance + (1 - by_chance) * (1 - missed)
    by_row = np.where(moved, np.log(if_member / by_chance), np.log(missed))
    sums = np.where(rows >= 0, by_row[rows], 0).cumsum(axis=1)
    cuts = [_SHORTEST_CUT << n for n in range(16) if _SHORTEST_CUT << n < sums.shape[1]]
    chances = [*[_CHANCE_OF_A_CUT] * len(cuts), 1 - _CHANCE_OF_A_CUT * len(cuts)]
    return np.asarray(logsumexp(sums[:, [*(cut - 2 for cut in cuts), -1]], axis=1, b=chances))


def _firsts(rows: Ints) -> Ints:
    """A record's token counts once, where it first stands."""
    order = rows.argsort(axis=1, kind="stable")
    repeats = np.diff(np.take_along_axis(rows, order, axis=1), axis=1, prepend=-1) == 0
    return np.where(np.take_along_axis(repeats, order.argsort(axis=1), axis=1), -1, rows)
