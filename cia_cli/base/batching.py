"""Fits work into memory: measures what a piece of it takes, and halves a batch that fails."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cia_cli.base.errors import InputError

T = TypeVar("T")


class Peak(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside the block, on any device."""

    def __init__(self, limit: float = math.inf) -> None:
        """Past the `limit` it raises `MemoryError`, since the system might end the process."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._limit = limit
        self.bytes = 0
        """The most that were alive at once."""
        self.alive = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing it takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for storage in _storages(result) - given:
            self.alive += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.bytes = max(self.bytes, self.alive)
        if self.alive > self._limit:
            raise MemoryError
        return result

    def _free(self, size: int) -> None:
        self.alive -= size


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return {each.untyped_storage() for each in tensors if each.layout == torch.strided}


class Batcher:
    """Remembers, for each kind of work, the largest batch that has not failed."""

    def __init__(self, start: int, item: str, remedy: str) -> None:
        """`item` names what a row is, and `remedy` says what to do if a single one is too much."""
        self.start, self._item, self._remedy = start, item, remedy
        self.limits: dict[str, int] = {}

    def map(self, work: str, rows: int, compute: Callable[[slice], torch.Tensor]) -> torch.Tensor:
        """Joins `compute(part)` over parts that cover `rows` rows."""
        return torch.cat(list(self.each(work, rows, compute)))

    def each(self, work: str, rows: int, compute: Callable[[slice], T]) -> Iterator[T]:
        """`compute` must leave no trace if it fails, since it is called again on less."""
        done = 0
        while done < rows:
            size = min(self.limits.get(work, self.start), rows - done)
            try:
                result = compute(slice(done, done + size))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    cause = f"Memory ran out in {work}, even with one {self._item} at a time."
                    raise OutOfMemoryError(cause, self._remedy) from error
                self.limits[work] = size // 2
            else:
                done += size
                yield result
                del result
                continue
            # Outside the handler, whose traceback keeps the failed batch's tensors alive.
            clear_device_cache(garbage_collection=True)


class OutOfMemoryError(InputError):
    """The least that a piece of work needs is more than there is."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(
        should_reduce_batch_size(error)
    )
