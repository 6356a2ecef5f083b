"""One round's matches as z-scores, and their sums over the rounds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from cia_cli.plugin import Flags, Floats

from .null import standardised, surprise
from .weighing import expected_weights

# The z-score of a view that a client did train on.
_Z_OF_A_HIT = 3.0


@dataclass(frozen=True)
class ClientScores:
    z: Floats
    """Records x parts x clients. A part is one tensor in one metric."""
    expected: Floats
    """How large a member's z-score should be in each part, compared with the others."""

    def __add__(self, other: "ClientScores") -> "ClientScores":
        return ClientScores(np.hstack([self.z, other.z]), np.append(self.expected, other.expected))


def of_round(matches: Floats, errors: Floats, null: Flags, expected: Floats) -> ClientScores:
    """Of records x views x tensors x clients, and of each view's error at the model's outputs."""
    z = standardised(matches, null)
    views, clients = z.shape[1], z.shape[3]
    for tensor in np.moveaxis(z, 2, 0):
        rows, null_rows = tensor.reshape(-1, clients), tensor[null].reshape(-1, clients)
        tensor[:] = surprise(rows, null_rows).reshape(tensor.shape)
    if views == 1:
        return ClientScores(z[:, 0], expected)
    shares = errors / errors.sum(axis=1, keepdims=True)
    mean = np.einsum("nv,nvtk->ntk", shares / np.linalg.norm(shares, axis=1, keepdims=True), z)
    # A client saw few of the views. Where one of them stands out, the mean would hide it.
    by_view = standardised(expected_weights(z[null, 0], expected) @ z, null)
    log_ratio = logsumexp(_Z_OF_A_HIT * (by_view - _Z_OF_A_HIT / 2), axis=1, b=1 / views)
    hit = np.logaddexp(0, log_ratio)[:, None]
    both = standardised(np.hstack([mean, hit]), null)
    return ClientScores(both, np.append(expected, np.linalg.norm(expected)))
