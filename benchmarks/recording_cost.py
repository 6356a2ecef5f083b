"""The memory and the time that recording takes: 50 clients of a ResNet-18, for two rounds.

    python -m benchmarks.recording_cost

One client's epoch on 1,000 pictures of 32 x 32 is timed, and a round is taken to be 50 of those.
The clients that are recorded only add a small number to every weight. Times are the processor's.
Memory is the process's peak beyond that of the same loop without a recorder. It needs Linux.
"""

import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import torch
from torchvision.models import resnet18

import cia_cli
from cia_cli.core.weights import size_in_bytes

CLIENTS, ROUNDS, PICTURES, BATCH = 50, 2, 1000, 50


def memory(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def federate(start, local, recorder=None):
    """The peak of memory, and the seconds of the processor and of the clock in the recorder."""
    Path("/proc/self/clear_refs").write_text("5")
    seconds = torch.zeros(2).double()

    def record(method, *arguments):
        if recorder:
            before = time.process_time(), time.perf_counter()
            getattr(recorder, method)(*arguments)
            seconds.add_(
                torch.tensor([time.process_time() - before[0], time.perf_counter() - before[1]])
            )

    for _ in range(ROUNDS):
        record("start_round", start)
        for client in range(CLIENTS):
            for tensor in local.values():
                tensor += 1e-3 if tensor.is_floating_point() else 1
            record("add_update", client, local)
        for name, tensor in start.items():
            tensor.copy_(local[name])
        record("end_round", start)
    return memory("VmHWM"), *(seconds / ROUNDS).tolist()


def one_client():
    model, pictures = resnet18(num_classes=10), torch.randn(PICTURES, 3, 32, 32)
    steps, before = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), time.process_time()
    for batch in pictures.split(BATCH):
        steps.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), torch.arange(BATCH) % 10).backward()
        steps.step()
    return time.process_time() - before


def in_own_process(results):
    start, local = (resnet18(num_classes=10).state_dict() for _ in range(2))
    with tempfile.TemporaryDirectory() as folder, cia_cli.Recorder(Path(folder, "run")) as recorder:
        plain = federate(start, local)[0]
        peak, *seconds = federate(start, local, recorder)
        stored = len(list(recorder.folder.glob("rounds/*/update-*")))
    results.put((stored, size_in_bytes(start), peak - plain, *seconds))


if __name__ == "__main__":
    training = CLIENTS * one_client()
    # Or the allocator would keep what was freed, and the peak would say little. It costs time.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    spawning = multiprocessing.get_context("spawn")
    spawning.Process(target=in_own_process, args=(results := spawning.Queue(),)).start()
    stored, model, peak, processor, clock = results.get()
    print(f"{stored} updates of {model / 1e6:.0f} MB were stored")
    print(f"memory: {peak / 1e6:.0f} MB, or {peak / model:.2f} models")
    print(f"a round's training: {training:.0f} s")
    print(f"its recording: {processor:.1f} s, or {processor / training:.1%} ({clock:.0f} s in all)")
