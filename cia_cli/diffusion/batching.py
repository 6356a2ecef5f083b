"""Fits work into memory: batches shrink when it runs out, and idle parts leave the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from cia_cli.base.errors import CiaError


class Batcher:
    """Remembers, for each kind of work, the largest batch that has not failed."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.limits: dict[str, int] = {}

    def map(self, work: str, rows: int, compute: Callable[[slice], torch.Tensor]) -> torch.Tensor:
        """Joins `compute(part)` over parts that cover `rows` rows."""
        results, done = [], 0
        while done < rows:
            size = min(self.limits.get(work, self.start), rows - done)
            try:
                results.append(compute(slice(done, done + size)))
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                if size == 1:
                    raise CiaError(
                        f"Memory ran out in {work}, even with one picture at a time.",
                        "Free some memory, or --set model.precision=float16, model.offload=true "
                        "or model.checkpointing=true.",
                    ) from error
                self.limits[work] = size // 2
            else:
                done += size
                continue
            # Outside the handler, whose traceback keeps the failed batch's tensors alive.
            clear_device_cache(garbage_collection=True)
        return torch.cat(results)


@contextmanager
def on_device(device: torch.device, *parts: Any) -> Iterator[None]:
    """Brings in the parts that are offloaded. They stay if a backward pass will need them."""
    away = [part for part in parts if part.device.type != device.type]
    for part in away:
        part.to(device)
    yield
    for part in () if torch.is_grad_enabled() else away:
        part.to("cpu")
