"""Inverts 16 pictures together, and one by one.

python benchmarks/t2i_batching.py TESTBED
"""

import sys
import time
from pathlib import Path

import torch

from cia_cli.base.progress import silent
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.loading import load_target
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.pictures import find_pictures
from cia_cli.t2i import invert

PICTURES, STEPS, REPEATS = 16, 50, 3


@torch.no_grad()
def main(testbed: Path) -> None:
    runtime = Runtime.create()
    target = load_target(str(testbed / "model"), None, PipelineOptions(), runtime)
    pictures = find_pictures([testbed / "calibration"], silent)[:PICTURES]
    pixels = torch.stack([p.pixels(target.resolution) for p in pictures]).to(runtime.device)

    # On one thread, CPU time is the wall time of an idle machine.
    one_thread = not runtime.accelerated and torch.get_num_threads() == 1
    clock = time.process_time if one_thread else time.perf_counter

    def timed(size: int) -> tuple[float, torch.Tensor]:
        started = clock()
        runs = [list(invert(target, part, STEPS, 5e-3, seed=0)) for part in pixels.split(size)]
        tokens = torch.cat([steps[-1][0] for steps in runs]).cpu()
        return clock() - started, tokens

    print(f"{PICTURES} pictures, {STEPS} steps, on {runtime.description}")
    for _ in range(REPEATS):
        (alone, expected), (together, tokens) = timed(1), timed(PICTURES)
        apart = (tokens - expected).abs().max()
        print(
            f"one by one {alone:.2f} s, together {together:.2f} s: {alone / together:.1f} times "
            f"as fast; tokens differ by {apart:.0e} at most"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
