"""Weighs the layers and metrics by what they show of the members that the attacker knows."""

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import expit, logsumexp, softmax

from cia_cli.plugin import Floats

_RIDGE = 0.05
# How dearly the weights leave the direction that theory gives them, and how dearly they grow.
_TURNING, _GROWING = 5.0, 0.1


def expected_weights(null: Floats, expected: Floats) -> Floats:
    """The best weights if members' z-scores had the `expected` means. Their length is 1.

    `null` is records x parts x clients.
    """
    rows = null.transpose(0, 2, 1).reshape(-1, null.shape[1])
    root = np.linalg.cholesky(rows.T @ rows / len(rows) + _RIDGE * np.eye(rows.shape[1]))
    weights = nnls(root.T, np.linalg.solve(root, expected))[0]
    return np.asarray(weights / np.linalg.norm(weights))


def learnt_weights(members: Floats, null: Floats, expected: Floats) -> Floats:
    """Logistic regression in which a record's client is unknown, and no weight is below 0."""
    prior = expected_weights(null, expected)
    if not len(members):
        return prior
    z = np.concatenate([members, null])
    signs = np.where(np.arange(len(z)) < len(members), 1.0, -1.0)

    def cost(point: Floats) -> tuple[float, Floats]:
        weights, by_client = point[1:], point[1:] @ z
        margins = signs * (logsumexp(by_client, axis=1) + point[0])
        slopes, turned = -signs * expit(-margins), weights - prior * (prior @ weights)
        penalty = _TURNING * turned @ turned + _GROWING * weights @ weights
        gradient = np.einsum("nk,npk->p", softmax(by_client, axis=1) * slopes[:, None], z)
        gradient += 2 * (_TURNING * turned + _GROWING * weights)
        return np.logaddexp(0, -margins).sum() + penalty, np.append(slopes.sum(), gradient)

    bounds = [(None, None)] + [(0, None)] * len(prior)
    first, exactly = np.append(-3, prior), {"ftol": 1e-14, "gtol": 1e-7}
    found = minimize(cost, first, jac=True, method="L-BFGS-B", bounds=bounds, options=exactly).x[1:]
    # Where the known members show nothing, theory has the last word.
    return np.asarray(found + 0.01 * prior)
