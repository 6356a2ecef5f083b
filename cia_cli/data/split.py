"""Splits a data set into the clients' records, the server's and the test records."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from cia_cli.arrays import Ints
from cia_cli.data import partition
from cia_cli.data.dataset import Dataset
from cia_cli.data.truth import NOBODY, Role, Truth
from cia_cli.errors import InputError
from cia_cli.hashing import derive_rng
from cia_cli.profile import Profile

SMALLEST_POOL = 10

_MEMBER_ROLES: dict[Role, float] = {"evaluate": 0.5, "fit": 0.4, "select": 0.1}
_TEST_ROLES: dict[Role, float] = {"evaluate": 0.5, "calibrate": 0.5}
_SERVER_ROLES: dict[Role, float] = {"fit": 0.975, "select": 0.025}


def split(dataset: Dataset, profile: Profile) -> Truth:
    """Draws the pools, the roles and the owners. The order of the rows does not matter."""
    size = len(dataset.records)
    rng = derive_rng(profile.seed, "split")
    train = rng.permutation(dataset.in_content_order(np.arange(dataset.train_size)))
    test = rng.permutation(dataset.in_content_order(np.arange(dataset.train_size, size)))
    if not len(test):
        test, train = np.split(train, [_amount(profile.split.test, len(train))])
    members, server = np.split(train, [_amount(profile.split.members, len(train))])
    if min(len(members), len(test), len(server)) < SMALLEST_POOL:
        raise InputError(
            f"The {size:,} records split into {len(members):,} members, {len(test):,} test "
            f"records and {len(server):,} for the server, and each needs {SMALLEST_POOL} or more.",
            "Change split.members or split.test with --set, or give more data.",
        )
    role = np.empty(size, dtype="U9")
    for pool, shares in ((members, _MEMBER_ROLES), (test, _TEST_ROLES), (server, _SERVER_ROLES)):
        ends = np.round(np.cumsum(list(shares.values())) * len(pool)).astype(int)
        for name, rows in zip(shares, np.split(pool, ends[:-1]), strict=True):
            role[rows] = name
    owner = np.full(size, NOBODY)
    clients, owner[members] = _owners(dataset, members, profile)
    return Truth(clients, owner, role)


def without_absent_clients(truth: Truth, present: Collection[str]) -> Truth:
    """Sets aside the records of clients that never train.

    The model does not see them, so scoring them as members would understate the leak.
    """
    clients = tuple(client for client in truth.clients if client in present)
    places = {client: place for place, client in enumerate(clients)}
    renumbered = np.array([places.get(client, NOBODY) for client in truth.clients])
    owner = np.where(truth.member, renumbered[truth.owner], NOBODY)
    role = np.where(truth.member & (owner == NOBODY), "unused", truth.role)
    return replace(truth, clients=clients, owner=owner, role=role)


def _amount(amount: int | float, available: int) -> int:
    return amount if isinstance(amount, int) else round(amount * available)


def _owners(dataset: Dataset, members: Ints, profile: Profile) -> tuple[tuple[str, ...], Ints]:
    options = profile.federation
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
    if options.partition == "iid":
        owners = partition.iid(len(members), options.clients, rng)
    else:
        labels = dataset.records.labels.numpy()[members]
        owners = partition.dirichlet(labels, options.clients, options.alpha, rng)
    return tuple(map(str, range(options.clients))), owners
