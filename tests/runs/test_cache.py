import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cia_cli.base.hashing import derive_seed, digest
from cia_cli.core.cache import Cache, serialised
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
    assert Cache(cache.folder).get_or_compute("key", pytest.fail)["values"].sum() == 0
    (path,) = cache.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    cache = Cache(cache.folder)
    assert cache.get_or_compute("key", lambda: {"values": torch.ones(100)})["values"].sum() == 100


def test_only_records_that_are_new_to_an_entry_are_computed(tmp_path):
    records, asked = random_records(300, (1, 2, 2)), []

    def compute(lacking):
        asked.append(len(lacking))
        return lacking.inputs.flatten(1)

    for rows in ([0, 1, 1, 2], range(299, -1, -1), [7, 3, 7], []):
        some = records[torch.tensor(rows, dtype=torch.long)]
        assert torch.equal(Cache(tmp_path).by_record("key", some, compute), some.inputs.flatten(1))
    assert asked == [3, 297]


def numbers(kilobytes):
    return {"values": torch.ones(250 * kilobytes)}


def stored(folder, keys):
    return [key for key in keys if key in Cache(folder)]


def test_further_records_leave_the_earlier_parts_as_they_are_and_a_lost_part_is_made_again(
    tmp_path,
):
    records, asked = random_records(30, (1, 2, 2)), []

    def measure(count):
        def compute(lacking):
            asked.append(len(lacking))
            return lacking.inputs

        values = Cache(tmp_path).by_record("key", records[:count], compute)
        assert torch.equal(values, records[:count].inputs)
        return {path: path.stat().st_ino for path in tmp_path.iterdir()}

    first, second, third = measure(5), measure(12), measure(30)
    assert first.items() < second.items() < third.items()
    (second.keys() - first.keys()).pop().unlink()
    measure(30)
    assert asked == [5, 7, 18, 25]


def test_what_saves_least_time_for_its_size_goes_first(tmp_path):
    cache, keys = Cache(tmp_path, 100_000), ["small", "dear", "cheap", "dearer", "cheaper"]
    cache.put("small", numbers(1), 1)
    cache.put("dear", numbers(40), 100)
    cache.put("cheap", numbers(40), 1)
    cache.put("dearer", numbers(40), 200)
    cache.put("cheaper", numbers(40), 0.5)
    assert stored(tmp_path, keys) == ["small", "dear", "dearer"]
    Cache(tmp_path, 50_000).trim()
    assert stored(tmp_path, keys) == ["dearer"]


def test_an_entry_that_lies_unused_makes_way_for_a_cheaper_one(tmp_path):
    for key in ("used", "unused"):
        Cache(tmp_path).put(key, numbers(40), 100)
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() - 30 * 86400,) * 2)
    cache = Cache(tmp_path, 100_000)
    cache.get("used")
    cache.put("new", numbers(40), 10)
    assert stored(tmp_path, ["used", "unused", "new"]) == ["used", "new"]


def test_a_large_entry_that_is_quickly_made_is_not_kept(tmp_path):
    large, cache = numbers(4000), Cache(tmp_path, 1e9)
    cache.get_or_compute("key", lambda: large)
    assert "key" in cache
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("limit", [0, 1e9])
def test_a_command_loses_nothing_whatever_another_does_to_the_folder(tmp_path, limit):
    odd = {"none": torch.ones(0, 3), "one": torch.tensor(True), "half": torch.eye(3).bfloat16().T}
    Cache(folder := tmp_path / "cache").put("read", odd)
    cache, records = Cache(folder, limit), random_records(9, (1, 2, 2))
    assert cache.hold("read")
    cache.put("put", odd)
    cache.by_record("rows", records, lambda lacking: lacking.inputs)
    Cache(folder, 0).trim()
    assert not any(folder.iterdir())
    shutil.rmtree(folder)
    assert digest(cache.get("read")) == digest(cache.get("put")) == digest(odd)
    assert torch.equal(cache.by_record("rows", records, pytest.fail), records.inputs)
    cache.put("later", odd)
    assert "later" in cache


def test_commands_that_take_turns_stay_within_one_limit(tmp_path):
    caches = [Cache(tmp_path, 200_000) for _ in range(3)]
    for number in range(90):
        caches[number % 3].put(number, numbers(1 + number % 7), number + 1)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
    assert len(stored(tmp_path, range(90))) > 40


def test_commands_that_evict_each_others_entries_get_their_values(tmp_path):
    records = random_records(100, (1, 8, 8))

    def command(seed):
        rng, cache = np.random.default_rng(seed), Cache(tmp_path, 50_000)
        for key in rng.integers(6, size=10).tolist():
            some = records[rng.integers(100, size=30)]
            values = cache.by_record(key, some, lambda lacking, key=key: key * lacking.inputs)
            assert torch.equal(values, key * some.inputs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(command, range(12)))
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000


def test_only_entries_and_what_a_crash_left_are_removed(tmp_path):
    observed = tmp_path / f"{digest('an earlier release')}.safetensors"
    observed.write_bytes(serialised({"rounds": torch.ones(3)}))
    for name in ("mine.safetensors", ".writing-now", ".writing-old", f"{digest(0)}.safetensors"):
        (tmp_path / name).write_text("text")
    os.utime(tmp_path / ".writing-old", (0, 0))
    Cache(tmp_path, 0).trim()
    assert {p.name for p in tmp_path.iterdir()} == {
        observed.name,
        "mine.safetensors",
        ".writing-now",
    }
