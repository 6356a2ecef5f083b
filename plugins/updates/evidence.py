"""What the rounds show of each record, for each client and each pair of a metric and a tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from cia_cli.plugin import AttackContext, Flags, Floats, Matching, Records, Round

from .decay import Weights, without_decay
from .null import surprise
from .weighing import expected_weights

# A member's z-score grows with the root of a tensor's size, and a little faster in practice.
_SIZE_POWER = 0.75
# The z-score of the one view that a client did train on.
_Z_OF_A_HIT = 3.0


@dataclass(frozen=True)
class Sighting:
    """What an adversary saw of one round."""

    round: Round
    ends: Sequence[Callable[[], Weights]]
    """The models that training led to."""
    credited: Sequence[tuple[int, int]]
    """Pairs of an end and a client, by their places: whose records may be in which."""


@dataclass(frozen=True)
class Evidence:
    z: Floats
    """Records x parts x clients."""
    expected: Floats
    """How large a member's z-score should be in each part, compared with the others."""

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(np.hstack([self.z, other.z]), np.append(self.expected, other.expected))


def gather(
    context: AttackContext,
    sightings: Sequence[Sighting],
    records: Records,
    null: Flags,
    how: Matching,
    sizes: Mapping[str, int],
    clients: int,
) -> Evidence:
    """Sums each client's z-scores over its rounds. `null` marks the attacker's non-members."""
    expected = (
        np.array([sizes[name] for name in how.tensors]) / max(sizes.values())
    ) ** _SIZE_POWER
    of_metric = np.append(expected, np.linalg.norm(expected)) if len(how.views) > 1 else expected
    sums = np.zeros((len(records), len(how.metrics) * len(of_metric), clients))
    squares = np.zeros((len(records), 1, clients))
    for seen in context.track(sightings, "Matching gradients with updates", len(sightings)):
        start = seen.round.start()
        ends = [without_decay(start, load) for load in seen.ends]
        matches, errors = context.signals.matches(seen.round, ends, records, how)
        z = np.hstack([_over_views(m, errors, null, expected) for m in np.moveaxis(matches, 2, 0)])
        # A record that the model already fits adds nothing to an update.
        weights = errors.mean(axis=1)[:, None, None]
        places, columns = map(list, zip(*seen.credited, strict=True)) if seen.credited else ([], [])
        sums[:, :, columns] += weights * z[:, :, places]
        squares[:, :, columns] += weights**2
    totals = sums / np.sqrt(np.maximum(squares, np.finfo(float).tiny))
    return Evidence(standardised(totals, null), np.tile(of_metric, len(how.metrics)))


def standardised(values: Floats, null: Flags) -> Floats:
    spread = values[null].std(axis=0)
    return np.asarray((values - values[null].mean(axis=0)) / np.where(spread > 0, spread, np.inf))


def _over_views(matches: Floats, errors: Floats, null: Flags, expected: Floats) -> Floats:
    """Records x parts x ends, of records x views x tensors x ends."""
    z = np.empty_like(matches)
    for tensor in range(z.shape[2]):
        rows = standardised(matches[:, :, tensor], null)
        flat = rows.reshape(-1, z.shape[3])
        z[:, :, tensor] = surprise(flat, rows[null].reshape(-1, z.shape[3])).reshape(rows.shape)
    if z.shape[1] == 1:
        return z[:, 0]
    shares = errors / errors.sum(axis=1, keepdims=True)
    mean = np.einsum("nv,nvtk->ntk", shares / np.linalg.norm(shares, axis=1, keepdims=True), z)
    # A client saw few of the views. Where one of them stands out, the mean would hide it.
    by_view = standardised(expected_weights(z[null, 0], expected) @ z, null)
    best = np.logaddexp(
        0, logsumexp(_Z_OF_A_HIT * (by_view - _Z_OF_A_HIT / 2), axis=1) - np.log(z.shape[1])
    )
    return np.hstack([standardised(mean, null), best[:, None]])
