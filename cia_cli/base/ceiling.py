"""Tries a piece of work under a limit on its memory.

Out of main memory a process is killed rather than told, so the work has to be stopped before that.
"""

from typing import Any

from cia_cli.base.batching import Peak
from cia_cli.base.runtime import Runtime

# A process keeps about so much of what it has freed, and uses it again.
_LEAST_ROOM = 2**26


class Ceiling(Peak):
    """Raises `MemoryError` as soon as the block's tensors take more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.alive > self._limit:
            raise MemoryError
        return result


def room_to_go_on(runtime: Runtime) -> int:
    """The budget's room for work that is under way, which always has enough for a small model."""
    return max(runtime.room, _LEAST_ROOM)
