"""Splits a data set into the clients' records, the server's and the test records."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from cia_cli.base.arrays import Flags, Ints
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.core.truth import NOBODY, Role, Truth
from cia_cli.data.canaries import flip_coins
from cia_cli.data.dataset import Dataset
from cia_cli.schema.profile import Profile

SMALLEST_POOL = 10

Shares = dict[Role, float]
MEMBER_ROLES: Shares = {"evaluate": 0.5, "fit": 0.4, "select": 0.1}
NON_MEMBER_ROLES: Shares = {"evaluate": 0.35, "calibrate": 0.35, "fit": 0.25, "select": 0.05}
"""For those that the user gives."""
_TEST_ROLES: Shares = {"evaluate": 0.5, "calibrate": 0.5}
_SERVER_ROLES: Shares = {"fit": 0.975, "select": 0.025}


def split(dataset: Dataset, profile: Profile) -> Truth:
    """Draws the pools, the roles and the owners. The order of the rows does not matter."""
    size = len(dataset.records)
    rng = derive_rng(profile.seed, "split")
    train = shuffled(dataset, np.arange(dataset.train_size), rng)
    test = shuffled(dataset, np.arange(dataset.train_size, size), rng)
    pools = [(train, MEMBER_ROLES), (test, NON_MEMBER_ROLES)]
    pools = pools if profile.data.non_members else _pools(dataset, train, test, profile)
    members, owner = pools[0][0], np.full(size, NOBODY)
    clients, owner[members] = _owners(dataset, members, profile)
    return flip_coins(dataset, Truth(clients, owner, roles(dataset, pools)), profile.seed)


def _pools(
    dataset: Dataset, train: Ints, test: Ints, profile: Profile
) -> list[tuple[Ints, Shares]]:
    """The members, the test records and the server's, each with the shares of their roles."""
    size = len(dataset.records)
    if (most := profile.split.most) and len(train) + len(test) > most:
        held_out = min(len(test), _amount(profile.split.test, most))
        train, test = _cut(dataset, train, [most - held_out])[0], _cut(dataset, test, [held_out])[0]
    if not len(test):
        test, train = _cut(dataset, train, [_amount(profile.split.test, len(train))])
    held = _amount(profile.split.members, len(train))
    # A share near 1 means "as many as can be". It would leave the server of small data too few.
    if isinstance(profile.split.members, float):
        held = min(held, max(len(train) - SMALLEST_POOL, 0))
    members, server = _cut(dataset, train, [held])
    if min(len(members), len(test), len(server)) < SMALLEST_POOL:
        raise InputError(
            f"The {size:,} records split into {len(members):,} members, {len(test):,} test "
            f"records and {len(server):,} for the server, and each needs {SMALLEST_POOL} or more.",
            "Change split.members or split.test with --set, or give more data."
            + (" A group is never split." if dataset.groups is not None else ""),
        )
    return [(members, MEMBER_ROLES), (test, _TEST_ROLES), (server, _SERVER_ROLES)]


def shuffled(dataset: Dataset, rows: Ints, rng: np.random.Generator) -> Ints:
    """The rows that are in use, in random order, with those of a group next to each other."""
    if dataset.left_out is not None:
        rows = rows[~dataset.left_out[rows]]
    rows = rng.permutation(dataset.in_content_order(rows))
    if dataset.groups is None:
        return rows
    names, group = np.unique(dataset.groups[rows], return_inverse=True)
    return rows[np.argsort(rng.permutation(len(names))[group], kind="stable")]


def roles(dataset: Dataset, pools: Iterable[tuple[Ints, Shares]]) -> NDArray[np.str_]:
    """Deals each shuffled pool out to roles, in the given shares."""
    role = np.full(len(dataset.records), "unused", dtype="U9")
    for pool, shares in pools:
        ends = np.round(np.cumsum(list(shares.values())) * len(pool)).astype(int)
        for name, rows in zip(shares, _cut(dataset, pool, ends[:-1].tolist()), strict=True):
            role[rows] = name
    return role


def without_unseen(truth: Truth, seen: Flags) -> Truth:
    """Sets aside the members that no batch holds.

    The model does not see them, so scoring them as members would understate the leak.
    """
    unseen = truth.member & ~seen
    owner = np.where(unseen, NOBODY, truth.owner)
    present = np.unique(owner[owner != NOBODY])
    owner = np.where(owner == NOBODY, NOBODY, np.searchsorted(present, owner))
    # A canary keeps its coin, or the bound would not hold.
    role = np.where(unseen & (truth.role != "planted"), "unused", truth.role)
    return Truth(tuple(truth.clients[place] for place in present), owner, role)


def _cut(dataset: Dataset, rows: Ints, places: list[int]) -> list[Ints]:
    """Splits at those places, or at the end of the group that a place falls in."""
    if dataset.groups is None:
        return np.split(rows, places)
    groups = dataset.groups[rows]
    bounds = np.concatenate([[0], np.flatnonzero(groups[1:] != groups[:-1]) + 1, [len(rows)]])
    return np.split(rows, bounds[np.searchsorted(bounds, np.minimum(places, len(rows)))])


def _amount(amount: int | float, available: int) -> int:
    return amount if isinstance(amount, int) else round(amount * available)


def _owners(dataset: Dataset, members: Ints, profile: Profile) -> tuple[tuple[str, ...], Ints]:
    """Deals the members out to the clients. Each goes to exactly one, and no client is empty."""
    options = profile.federation
    if options.protocol == "central":
        return ("0",), np.zeros(len(members), dtype=np.int64)
    if (options.partition == "column") != (dataset.sites is not None):
        raise InputError(
            "federation.partition=column and data.client_column go together, and one is missing.",
            "Use --client-column NAME, which sets both.",
        )
    if dataset.sites is not None:
        names, owners = np.unique(np.array(dataset.sites)[members], return_inverse=True)
        if "" in names:
            raise InputError("The client column holds empty text.", "Name every row's client.")
        return tuple(names.tolist()), owners
    rng = derive_rng(profile.seed, "partition")
    leaders, group = members, np.arange(len(members))
    if dataset.groups is not None:
        groups = dataset.groups[members]
        _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
        leaders = members[firsts]
    if options.clients > (size := len(leaders)):
        raise InputError(
            f"There are more clients ({options.clients:,}) than records to give them ({size:,}).",
            f"Use --clients {size} or fewer, or raise split.members.",
        )
    if options.partition == "iid":
        owners = iid(size, options.clients, rng)
    else:
        owners = dirichlet(dataset.label_groups[leaders], options.clients, options.alpha, rng)
    return tuple(map(str, range(options.clients))), owners[group]


def iid(size: int, clients: int, rng: np.random.Generator) -> Ints:
    return rng.permutation(np.arange(size) % clients)


def dirichlet(labels: Ints, clients: int, alpha: float, rng: np.random.Generator) -> Ints:
    """Splits each class in shares drawn from Dirichlet(alpha). A small alpha skews the labels."""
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
