"""A run's files of tensors. Those that do not change are stored once, in a base file."""

from collections.abc import Container
from functools import lru_cache
from pathlib import Path

import safetensors.torch

from cia_cli.core.cache import serialised
from cia_cli.core.weights import Weights, size_in_bytes, unchanged
from cia_cli.runs.stored import fetch, store
from cia_cli.schema.manifest import StoredFile

# Of the model's size. For a smaller saving, each file stays a whole model that any program reads.
_WORTH_A_BASE = 0.1


def base_for(
    folder: Path, path: str, start: Weights, result: Weights, previous: StoredFile | None
) -> StoredFile | None:
    """The base of the `previous` result, unless this round leaves much more as it was.

    A new one is then written to `path`.
    """
    base, still = previous and previous.base, unchanged(start, result)
    stored = unchanged(_shared(folder, base), still)
    if size_in_bytes(still) - size_in_bytes(stored) <= _WORTH_A_BASE * size_in_bytes(result):
        return base
    return store(folder, path, serialised(still))


def store_weights(
    folder: Path, stem: str, weights: Weights, base: StoredFile | None, twin: StoredFile | None
) -> StoredFile:
    """Writes what the `base` lacks of the `weights`, unless the `twin` already holds them."""
    held = _shared(folder, base)
    # A reader adds all of the base, so it must not have a tensor that the weights lack.
    shared = unchanged(held, weights) if held.keys() <= weights.keys() else {}
    content = serialised({name: each for name, each in weights.items() if name not in shared})
    under = base if shared else None
    if twin and twin.base == under and twin.holds(content):
        return twin
    return store(folder, f"{stem}.safetensors", content).model_copy(update={"base": under})


def load_weights(folder: Path, file: StoredFile) -> Weights:
    """Every model that is read shares the base's tensors, so they must not be changed."""
    return _shared(folder, file.base) | safetensors.torch.load(fetch(folder, file))


def bytes_to_store(count: int, model: Weights, frozen: Container[str]) -> int:
    """For `count` versions of the `model`."""
    whole = size_in_bytes(model)
    once = sum(tensor.nbytes for name, tensor in model.items() if name in frozen)
    return count * whole - (count - 1) * once * (once > _WORTH_A_BASE * whole)


def _shared(folder: Path, file: StoredFile | None) -> Weights:
    if file is None:
        return {}
    path = folder / file.path
    return _read_once(folder.absolute(), file, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=1)
def _read_once(folder: Path, file: StoredFile, changed: int) -> Weights:
    """The time at which the file `changed` is part of the key, so that damage is noticed."""
    return safetensors.torch.load(fetch(folder, file))
