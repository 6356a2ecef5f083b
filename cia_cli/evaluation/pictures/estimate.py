"""Says how long scoring will take, from a timed step of the denoiser."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

from cia_cli.base.progress import roughly
from cia_cli.diffusion.target import Target
from cia_cli.evaluation.pictures.request import Method

# In forward steps: inversion also goes backward, and generation also decodes and compares.
_INVERSION_STEP = 2.3
_GENERATION_STEP = 1.25
_GENERATIONS_AT_ONCE = 8


def estimate(
    target: Target, workload: Sequence[tuple[Method, int]], group: int, cached: int
) -> str:
    """`workload` pairs each method with the number of pictures that it has still to score."""

    @cache
    def step(rows: int, half: bool) -> float:
        """Seconds for each row."""
        noisy, seconds = target.noise(min(rows, target.batcher.start), 0, "timing"), []
        # The first step also allocates memory and picks kernels.
        for _ in range(2):
            started = time.perf_counter()
            with target.half_precision() if half else nullcontext():
                target.predict_noise(noisy, 0, [""] * len(noisy)).cpu()
            seconds.append(time.perf_counter() - started)
        return min(seconds) / len(noisy)

    total, half = 0.0, target.runtime.accelerated
    for method, pictures in workload:
        if not (pictures and method.spec.work):
            continue
        rows = min(pictures, group)
        for kind, steps in method.spec.work(method.options).items():
            if kind == "generate":
                rows_at_once = min(rows * _GENERATIONS_AT_ONCE, target.batcher.start)
                each = _GENERATION_STEP * step(rows_at_once, half) * (1 + (target.guidance != 1))
            else:
                each = _INVERSION_STEP * step(rows, half) if kind == "invert" else step(rows, False)
            total += pictures * steps * each
    left = sum(pictures for _, pictures in workload)
    if not left:
        return "Every score is in the cache."
    reused = f"; {cached:,} more are in the cache" if cached else ""
    return f"Estimated time: {roughly(total)} for {left:,} score(s){reused}."
