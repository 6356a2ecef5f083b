import numpy as np
import pytest
import torch

from cia_cli.base.hashing import derive_seed, digest
from cia_cli.core.cache import Cache
from tests.samples import random_records


def test_different_content_has_different_digests():
    ones = torch.ones(2, 3)
    contents = [
        *(ones, ones.T, ones.double(), ones.flatten(), 2 * ones, {"a": ones}, {"b": ones}),
        *(["ab", "c"], ["a", "bc"], [["a"], "bc"], 1, "1", b"1", 1.0, None, [], {}),
    ]
    assert len(set(map(digest, contents))) == len(contents)


def test_same_content_has_the_same_digest():
    values = np.arange(6.0).reshape(2, 3)
    assert digest(values) == digest(np.asfortranarray(values))
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


def test_seeds_differ_by_every_key():
    keys = [
        (0, "a", 1, "x"),
        (1, "a", 1, "x"),
        (0, "b", 1, "x"),
        (0, "a", 2, "x"),
        (0, "a", 1, "y"),
    ]
    assert len({derive_seed(*key) for key in keys}) == len(keys)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5], lambda b: b[:-40] + b"!" + b[-39:], lambda b: b""]
)
def test_damaged_entry_is_computed_again(tmp_path, damage):
    cache = Cache(tmp_path / "cache")
    cache.put("key", {"values": torch.zeros(100)})
    assert cache.get_or_compute("key", pytest.fail)["values"].sum() == 0
    (path,) = cache.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get_or_compute("key", lambda: {"values": torch.ones(100)})["values"].sum() == 100


def test_only_records_that_are_new_to_an_entry_are_computed(tmp_path):
    records, asked = random_records(300, (1, 2, 2)), []

    def compute(lacking):
        asked.append(len(lacking))
        return lacking.inputs.flatten(1)

    for rows in ([0, 1, 1, 2], range(299, -1, -1), [7, 3, 7]):
        some = records[torch.tensor(rows)]
        assert torch.equal(Cache(tmp_path).by_record("key", some, compute), some.inputs.flatten(1))
    assert asked == [3, 297]
