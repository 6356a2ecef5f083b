"""Says how long scoring will take: roughly before the weights load, and then from a timed step."""

import json
import math
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import diffusers
import torch
from safetensors import safe_open

from cia_cli.base.errors import InputError
from cia_cli.base.memory import free_memory
from cia_cli.base.progress import roughly
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.hub import loading
from cia_cli.diffusion.loading import family_named, index_of
from cia_cli.diffusion.pictures import Picture
from cia_cli.diffusion.single_file import DENOISER_KEYS
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.weights import DENOISERS
from cia_cli.pictures.request import Method, Methods, Request

# In forward steps: inversion also goes backward, and generation also decodes and compares.
_INVERSION_STEP = 2.3
_GENERATION_STEP = 1.25
_TRAINING_STEP = 3
_GENERATIONS_AT_ONCE = 8
# Of the latents, where no config gives it.
_SIDE, _SIDE_BEFORE_XL, _TIMED_SIDE = 128, 64, 512


@dataclass(frozen=True)
class Clock:
    """Times the loaded denoiser, once for each size of batch."""

    target: Target
    _seconds: dict[tuple[int, bool], float] = field(default_factory=dict)

    def a_picture(self, method: Method, rows: int) -> float:
        """Seconds, where so many pictures go together."""
        target, total = self.target, 0.0
        for kind, steps in method.spec.work(method.options).items() if method.spec.work else ():
            at_once = rows * (_GENERATIONS_AT_ONCE if kind == "generate" else 1)
            half = target.runtime.accelerated and kind != "denoise"
            step = self._step(min(at_once, target.batcher.start), half) if steps else 0
            total += steps * _in_forward_steps(kind, target.guidance != 1) * step
        return total

    def _step(self, rows: int, half: bool) -> float:
        if (rows, half) not in self._seconds:
            noisy, seconds = self.target.noise(rows, 0, "timing"), list[float]()
            # The first step also allocates memory and picks kernels, which a slow one dwarfs.
            while len(seconds) < 2 and sum(seconds) < 2:
                started = time.perf_counter()
                with self.target.half_precision() if half else nullcontext(), torch.no_grad():
                    self.target.predict_noise(noisy, 0, [""] * rows).cpu()
                seconds.append(time.perf_counter() - started)
            self._seconds[rows, half] = min(seconds) / rows
        return self._seconds[rows, half]


def estimate(clock: Clock, workload: Sequence[tuple[Method, int]], group: int, cached: int) -> str:
    """`workload` pairs each method with the number of pictures that it has still to score."""
    if not (left := sum(pictures for _, pictures in workload)):
        return "Every score is in the cache."
    total = sum(n * clock.a_picture(method, min(n, group)) for method, n in workload if n)
    reused = f"; {cached:,} more are in the cache" if cached else ""
    return f"Estimated time: {roughly(total)} for {left:,} score(s){reused}."


def forecast(
    request: Request, methods: Methods, scored: Sequence[Picture], for_shadow: int = 0
) -> str:
    """From the denoiser's size and the speed of a product of matrices. No weights are read."""
    works = [method.spec.work(method.options) for method in methods.values() if method.spec.work]
    steps = sum(n * _in_forward_steps(kind, True) for work in works for kind, n in work.items())
    names, reads_captions = ", ".join(methods), any(m.reads_captions for m in methods.values())
    pictures = sum(len(each.ways if reads_captions else each.orientations) for each in scored)
    what = "picture(s)" if pictures == len(scored) else "turns and captions of the pictures"
    words = f"{names}: up to {steps:,.0f} steps of the denoiser for each of {pictures:,} {what}"
    training = for_shadow * request.settings.shadow.epochs * _TRAINING_STEP
    words += f", and {training:,} to train the shadow" if training else ""
    try:
        with loading(request.model, ""):
            family = family_named(request.model)
            weights, side = _size_of(request.model)
    except InputError:
        return f"{words}."  # Loading it will say what is wrong.
    if family.is_flow:
        _require_memory(request, weights)
    a_step = family.operations * weights * side**2
    operations = (pictures * steps + training) * a_step
    speed = _operations_a_second(Runtime.create(request.settings.runtime).device)
    words += f", {operations / 1e12:,.0f} TFLOP in all" if operations > 1e12 else ""
    words += f". That takes roughly {roughly(operations / speed)} here."
    minutes = request.settings.minutes
    if any(m.spec.cheaper for m in methods.values()) and steps * a_step / speed > 60 * minutes:
        words += f" It will do less, to fit --minutes {minutes:g} for a picture."
    return words


def within_budget(request: Request, name: str, seconds: Callable[[Method], float]) -> Request:
    """Halves a method's work until a picture fits the budget. Options that were set stay."""
    kept, method = set(request.settings.t2i.get(name, ())), request.method(name)
    while method.spec.cheaper and seconds(method) > 60 * request.settings.minutes:
        less = {k: v for k, v in method.spec.cheaper(method.options).items() if k not in kept}
        if less.items() <= method.option_values.items():
            break
        request = request.with_options(name, less)
        method = request.method(name)
    return request


def _in_forward_steps(kind: str, guided: bool) -> float:
    return {"generate": _GENERATION_STEP * (1 + guided), "invert": _INVERSION_STEP}.get(kind, 1)


def _require_memory(request: Request, weights: int) -> None:
    """The system would end the process without a word, after minutes of loading."""
    precision = request.settings.model.precision
    if (needed := weights * getattr(torch, precision).itemsize) > (free := free_memory()):
        halving = "Halve that with --set model.precision=bfloat16, or use"
        raise InputError(
            f"The denoiser of {request.model} takes {needed / 1e9:.0f} GB in {precision}, and "
            f"{free / 1e9:.0f} GB of this machine's main memory are free.",
            f"{halving if precision == 'float32' else 'Use'} a machine with more.",
        )


def _size_of(model: str) -> tuple[int, int]:
    """The number of the denoiser's weights, and the side of its latents."""
    if Path(model).is_file():
        with safe_open(model, "pt") as file:
            keys = file.keys()
            own = (key for key in keys if key.startswith(DENOISER_KEYS))
            weights = sum(math.prod(file.get_slice(key).get_shape()) for key in own)
        is_xl = any(key.startswith("conditioner.") for key in keys)
        return weights, _SIDE if is_xl else _SIDE_BEFORE_XL
    index = index_of(model)
    part = next(name for name in DENOISERS if name in index)
    config = getattr(diffusers, kind := index[part][1]).load_config(model, subfolder=part)
    return _weights_of(kind, json.dumps(config)), int(config.get("sample_size", _SIDE))


@cache
def _weights_of(kind: str, config: str) -> int:
    with torch.device("meta"):
        return int(getattr(diffusers, kind).from_config(json.loads(config)).num_parameters())


@cache
def _operations_a_second(device: torch.device) -> float:
    side = _TIMED_SIDE * (1 if device.type == "cpu" else 8)
    matrix = torch.ones(side, side, device=device)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=3)
    return 2 * side**3 / min(seconds)
