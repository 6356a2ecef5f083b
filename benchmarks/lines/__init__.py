"""The lines of `python -m benchmarks`. Each gives rows of its table."""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from cia_cli.core.records import Records

Options = argparse.Namespace
Row = list[str]


def compared(work: str, baseline: str, theirs: dict, ours: dict, quality: str) -> Row:
    sides = (f"{each['seconds']:.1f} s, {quality} {each['quality']:.3f}" for each in (theirs, ours))
    return [work, baseline, *sides, f"{theirs['seconds'] / ours['seconds']:.2f} times"]


def timed(work: Callable[[], float]) -> dict:
    """`work` returns a number, which also waits for the device."""
    began = time.perf_counter()
    quality = float(work())
    return {"seconds": time.perf_counter() - began, "quality": quality}


def as_arrays(**parts: Records) -> dict:
    return {
        f"{name} {letter}": tensor.numpy()
        for name, records in parts.items()
        for letter, tensor in (("x", records.stored), ("y", records.labels))
    }


def as_vector(weights: dict) -> dict:
    layers = ("conv1", "conv2", "dense1", "dense2", "output")
    tensors = (weights[f"{layer}.{kind}"] for layer in layers for kind in ("weight", "bias"))
    return {"weights": torch.cat([tensor.flatten() for tensor in tensors]).numpy()}


def command(*arguments: object) -> tuple[dict, float, float]:
    """The command's document, its seconds, and the peak gigabytes of all its processes."""
    words = [sys.executable, "-m", "cia_cli", *map(str, arguments), "--json"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "out").open("w+") as out:
        began, peak, ended = time.perf_counter(), [0], threading.Event()
        process = psutil.Popen(words, stdout=out, env=os.environ | {"CIA_RUNS": folder})
        threading.Thread(target=_watch, args=(process, peak, ended), daemon=True).start()
        code, seconds = process.wait(), time.perf_counter() - began
        ended.set()
        if code:
            raise RuntimeError(f"cia {arguments[0]} exited with {code}")
        out.seek(0)
        return json.load(out), seconds, peak[0] / 1e9


def _watch(process: psutil.Process, peak: list[int], ended: threading.Event) -> None:
    """Proportional sizes, since forked workers share most of their pages."""
    while not ended.wait(0.25):
        try:
            sizes = [each.memory_full_info() for each in (process, *process.children(True))]
        except psutil.Error:
            continue
        peak[0] = max(peak[0], sum(getattr(size, "pss", size.rss) for size in sizes))
