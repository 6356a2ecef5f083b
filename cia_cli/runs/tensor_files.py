"""A run's files of tensors. Those that do not change are stored once, in a base file."""

import hashlib
import os
import re
from collections.abc import Container, Iterable
from functools import lru_cache
from pathlib import Path

import safetensors.torch

from cia_cli.base.files import draft_of, put_in_place
from cia_cli.core.weights import Weights, size_in_bytes, unchanged
from cia_cli.runs.stored import fetch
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
    if previous and len(still) == len(result):
        return base  # A round that was discarded does not show what is frozen.
    stored = unchanged(_shared(folder, base), still)
    if size_in_bytes(still) - size_in_bytes(stored) <= _WORTH_A_BASE * size_in_bytes(result):
        return base
    return _store(folder, path, still, None, ())


def store_weights(
    folder: Path, stem: str, weights: Weights, base: StoredFile | None, *twins: StoredFile | None
) -> StoredFile:
    """Writes what the `base` lacks of the `weights`, unless one of the `twins` holds them."""
    held = _shared(folder, base)
    # A reader adds all of the base, so it must not have a tensor that the weights lack.
    shared = unchanged(held, weights) if held.keys() <= weights.keys() else {}
    own = {name: each for name, each in weights.items() if name not in shared}
    return _store(folder, f"{stem}.safetensors", own, base if shared else None, filter(None, twins))


def load_weights(folder: Path, file: StoredFile) -> Weights:
    """Every model that is read shares the base's tensors, so they must not be changed."""
    return _shared(folder, file.base) | safetensors.torch.load(fetch(folder, file))


def bytes_to_store(count: int, model: Weights, frozen: Container[str]) -> int:
    """For `count` versions of the `model`."""
    whole = size_in_bytes(model)
    once = sum(tensor.nbytes for name, tensor in model.items() if name in frozen)
    return count * whole - (count - 1) * once * (once > _WORTH_A_BASE * whole)


def _store(
    folder: Path, path: str, weights: Weights, base: StoredFile | None, twins: Iterable[StoredFile]
) -> StoredFile:
    """Straight from the tensors to the disk, since their bytes would take twice their memory."""
    with draft_of(folder / path) as draft:
        _save(weights, draft)
        with draft.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if twin := next((t for t in twins if (t.sha256, t.base) == (sha256, base)), None):
            return twin
        put_in_place(draft, folder / path)
    return StoredFile(path=path, size=(folder / path).stat().st_size, sha256=sha256, base=base)


def _save(weights: Weights, path: Path) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    try:
        safetensors.torch.save_file(plain, path)
    except safetensors.SafetensorError as error:
        # Callers tell a full disk by its number.
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise


def _shared(folder: Path, file: StoredFile | None) -> Weights:
    if file is None:
        return {}
    path = folder / file.path
    return _read_once(folder.absolute(), file, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=1)
def _read_once(folder: Path, file: StoredFile, changed: int) -> Weights:
    """The time at which the file `changed` is part of the key, so that damage is noticed."""
    return safetensors.torch.load(fetch(folder, file))
