"""Digests of content, and the seeds derived from them."""

import hashlib
import json
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from pydantic import BaseModel

from cia_cli.base.streamed import Streamed, blocks


def digest(*parts: object) -> str:
    """A SHA-256 over tensors, arrays, bytes, options, JSON values and containers of them."""
    hasher = hashlib.sha256()
    for chunk in _chunks(parts):
        # The length keeps ("ab", "c") apart from ("a", "bc").
        if isinstance(chunk, Streamed):
            hasher.update(chunk.nbytes.to_bytes(8, "little"))
            for block in blocks(chunk):
                hasher.update(_bytes_of(block))
        else:
            hasher.update(len(chunk).to_bytes(8, "little"))
            hasher.update(chunk)
    return hasher.hexdigest()


def derive_seed(seed: int, purpose: str, *keys: object) -> int:
    """The seed for one use, such as a client's round. No use depends on those before it."""
    return int(digest(seed, purpose, *keys)[:15], 16)


def derive_noise_seed(seed: int, secret: bytes | None, purpose: str, *keys: object) -> int | bytes:
    """As `derive_seed`, but 256 bits that follow from the `secret` if there is one."""
    if secret is None:
        return derive_seed(seed, purpose, *keys)
    return bytes.fromhex(digest(secret, purpose, *keys))


def derive_rng(seed: int, purpose: str, *keys: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *keys))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _chunks(part: object) -> Iterator[bytes | memoryview | Streamed]:
    if isinstance(part, torch.Tensor):
        yield f"tensor {part.dtype} {tuple(part.shape)}".encode()
        yield part if isinstance(part, Streamed) else _bytes_of(part)
    elif isinstance(part, np.ndarray):
        yield from _chunks(torch.from_numpy(part.copy()))
    elif isinstance(part, BaseModel):
        yield from _chunks(part.model_dump(mode="json"))
    elif isinstance(part, Mapping):
        yield b"mapping"
        yield from _chunks([(key, part[key]) for key in sorted(part)])
    elif isinstance(part, list | tuple):
        yield f"sequence {len(part)}".encode()
        for item in part:
            yield from _chunks(item)
    elif isinstance(part, bytes):
        yield b"bytes"
        yield part
    else:
        yield json.dumps(part).encode()
