from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cia_cli.data.dataset import Dataset
from cia_cli.data.split import dirichlet, iid, split
from cia_cli.schema.profile import load_profile
from cia_cli.stats.intervals import auc
from cia_cli.tasks.plain import Classification
from tests.samples import random_records


@given(
    size=st.integers(1, 200),
    share=st.floats(0, 1),
    alpha=st.sampled_from([1e-300, 1e-3, 1, 100]),
    seed=st.integers(0, 1000),
)
def test_every_record_has_one_client_and_no_client_is_empty(size, share, alpha, seed):
    rng, clients = np.random.default_rng(seed), max(round(size * share), 1)
    labels = rng.integers(5, size=size)
    for owners in (
        dirichlet(labels, clients, alpha, rng),
        iid(size, clients, rng),
    ):
        assert len(owners) == size
        assert set(owners) == set(range(clients))


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_class_shares_have_the_variance_of_the_dirichlet(alpha):
    labels = np.repeat(np.arange(200), 2000)
    owners = dirichlet(labels, 10, alpha, np.random.default_rng(0))
    shares = np.bincount(labels * 10 + owners, minlength=2000) / 2000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


@pytest.fixture(scope="module")
def like_cifar():
    dataset = Dataset(
        random_records(60_000, (1, 3, 3), 10),
        tuple("0123456789"),
        50_000,
        encoding=None,
        task=Classification(),
    )
    return dataset, split(dataset, load_profile("cifar10", {}))


def test_cifar10_profile_gives_the_papers_pools(like_cifar):
    _, truth = like_cifar
    parts = np.where(np.arange(60_000) < 50_000, np.where(truth.member, "member", "server"), "test")
    assert Counter(zip(parts, truth.role, strict=True)) == {
        ("member", "evaluate"): 5000,
        ("member", "fit"): 4000,
        ("member", "select"): 1000,
        ("test", "evaluate"): 5000,
        ("test", "calibrate"): 5000,
        ("server", "select"): 1000,
        ("server", "fit"): 39_000,
    }


def test_a_candidates_place_says_nothing_about_membership(like_cifar):
    dataset, truth = like_cifar
    member = truth.member[dataset.in_content_order(truth.rows("evaluate"))]
    place = np.arange(len(member), dtype=float)
    assert auc(place[member], place[~member]).value == pytest.approx(0.5, abs=0.02)


def test_column_partition_gives_each_member_to_its_site():
    sites = tuple(["north", "south", "east"][row % 3] for row in range(300))
    dataset = Dataset(
        random_records(300, (1, 3, 3)),
        tuple("abcd"),
        300,
        sites,
        encoding=None,
        task=Classification(),
    )
    truth = split(dataset, load_profile("digits", {"federation.partition": "column"}))
    members = np.flatnonzero(truth.member)
    assert len(members) == 70
    assert [truth.clients[truth.owner[row]] for row in members] == [sites[row] for row in members]
