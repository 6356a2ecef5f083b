"""Z-scores against the attacker's own non-members."""

import numpy as np
from scipy.linalg import pinvh
from sklearn.covariance import ledoit_wolf

from cia_cli.plugin import AttackContext, Flags, Floats

_TINY = 1e-12
_MOST_FOR_ADAPTERS = 200


def null_size(context: AttackContext, wanted: int, at_hand: int) -> int:
    """On a large model each record of the null costs a pass in every round, and few will do."""
    return min(wanted, at_hand, _MOST_FOR_ADAPTERS if context.signals.is_adapted else wanted)


def standardised(values: Floats, null: Flags) -> Floats:
    """Along the records, by those that `null` marks. What never varies there becomes 0."""
    spread = values[null].std(axis=0)
    return np.asarray((values - values[null].mean(axis=0)) / np.where(spread > 0, spread, np.inf))


def surprise(values: Floats, null: Floats) -> Floats:
    """Records x clients: what each client shows beyond what the others predict.

    z_k = (P (c - mean))_k / sqrt(P_kk), where P inverts the null's shrunk covariance.
    """
    mean, spread = null.mean(axis=0), np.maximum(null.std(axis=0), _TINY)
    precision = pinvh(ledoit_wolf((null - mean) / spread)[0])
    beyond_others = (values - mean) / spread @ precision
    return np.asarray(beyond_others / np.sqrt(np.maximum(precision.diagonal(), _TINY)))
