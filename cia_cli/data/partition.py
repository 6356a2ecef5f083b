"""Deals the members out to the clients. Each goes to exactly one, and no client is empty."""

import numpy as np

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError


def iid(size: int, clients: int, rng: np.random.Generator) -> Ints:
    _require_enough(size, clients)
    return rng.permutation(np.arange(size) % clients)


def dirichlet(labels: Ints, clients: int, alpha: float, rng: np.random.Generator) -> Ints:
    """Splits each class in shares drawn from Dirichlet(alpha). A small alpha skews the labels."""
    _require_enough(len(labels), clients)
    owners = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        bounds = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(rows)
        owners[rows] = np.searchsorted(bounds, np.arange(len(rows)) + 0.5)
    # Drawing again until no client is empty might never end at a small alpha.
    sizes = np.bincount(owners, minlength=clients)
    for client in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        owners[rng.choice(np.flatnonzero(owners == largest))] = client
        sizes[largest] -= 1
    return owners


def _require_enough(size: int, clients: int) -> None:
    if clients > size:
        raise InputError(
            f"There are more clients ({clients:,}) than records to give them ({size:,}).",
            f"Use --clients {size} or fewer, or raise split.members.",
        )
