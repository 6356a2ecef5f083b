"""Fits a text-to-image model's work into memory."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from cia_cli.base.batching import Batcher, Peak
from cia_cli.base.runtime import Runtime

T = TypeVar("T")
# More than Stable Diffusion holds for each pixel, with a backward pass.
_BYTES_A_PIXEL = 2**15
_REMEDY = (
    "Free some memory, raise runtime.memory_gb if you set it, or --set model.precision=float16, "
    "model.offload=true or model.checkpointing=true."
)


class PictureBatcher(Batcher):
    """Where memory could be short, the first picture of each work goes alone and is measured."""

    def __init__(self, start: int, side: int, runtime: Runtime) -> None:
        super().__init__(start, "picture", _REMEDY)
        self._guess, self._runtime = _BYTES_A_PIXEL * side**2, runtime
        self._measured: set[str] = set()

    def each(self, work: str, rows: int, compute: Callable[[slice], T]) -> Iterator[T]:
        room, most = self._runtime.room_to_go_on, self.limits.get(work, self.start)
        if work in self._measured or min(rows, most) * self._guess <= room // 2:
            return super().each(work, rows, compute)

        def measuring(part: slice) -> T:
            if work in self._measured:
                return compute(part)
            with Peak(room) as peak:
                result = compute(part)
            self.limits[work] = self._runtime.fitting(peak.bytes, most)
            self._measured.add(work)
            return result

        self.limits[work] = 1
        return super().each(work, rows, measuring)
