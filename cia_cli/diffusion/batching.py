"""Runs work in batches that shrink when memory runs out."""

from collections.abc import Callable

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from cia_cli.base.errors import CiaError


class Batcher:
    """Remembers, for each kind of work, the largest batch that has not failed."""

    def __init__(self, start: int) -> None:
        self.start = start
        self._limits: dict[str, int] = {}

    def limit(self, work: str) -> int:
        return self._limits.get(work, self.start)

    def map(self, work: str, rows: int, compute: Callable[[slice], torch.Tensor]) -> torch.Tensor:
        """Joins `compute(part)` over parts that cover `rows` rows."""
        results, done = [], 0
        while done < rows:
            size = min(self.limit(work), rows - done)
            try:
                results.append(compute(slice(done, done + size)))
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                if size == 1:
                    raise CiaError(
                        f"Memory ran out in {work}, even with one picture at a time.",
                        "Free some memory, or lower --set model.resolution.",
                    ) from error
                self._limits[work] = size // 2
            else:
                done += size
                continue
            # Outside the handler, whose traceback keeps the failed batch's tensors alive.
            clear_device_cache(garbage_collection=True)
        return torch.cat(results)
