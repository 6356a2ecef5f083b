"""Times the products of gradients and updates against a loop over records, and their memory.

The paper's CNN on random 32x32 pictures: neither figure depends on the values.

    python -m benchmarks.gradient_products
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.tables import peak_gigabytes
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals.cached import Signals
from cia_cli.signals.gradients import cosines
from cia_cli.signals.passes import Passes

ARCHITECTURE = choose_architecture("cnn", (3, 32, 32), 10)
CPU = Runtime(torch.device("cpu"), batch_size=128)
RECORDS, CLIENTS = 2048, 10


def pictures(count: int) -> Records:
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return Records(pixels, torch.randint(10, (count,)))


def loaders(count: int) -> list:
    return [partial(initial_weights, ARCHITECTURE, seed, CPU) for seed in range(count)]


def loop(start, ends, records: Records) -> torch.Tensor:
    network = build(ARCHITECTURE, start, CPU)
    updates = torch.stack(
        [torch.cat([(start[k] - end[k]).flatten() for k in start]) for end in ends]
    )
    updates /= updates.norm(dim=1, keepdim=True)
    rows = []
    for record in records.batches(1):
        loss = torch.nn.functional.cross_entropy(network(record.inputs), record.labels)
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, network.parameters())])
        rows.append(updates @ gradient / gradient.norm())
    return torch.stack(rows)


def speed() -> None:
    records = pictures(RECORDS)
    start, *ends = (load() for load in loaders(CLIENTS + 1))
    network = build(ARCHITECTURE, start, CPU)
    fast = partial(cosines, Passes(network, CPU), records, start, [end.copy for end in ends])
    print(f"{RECORDS} records, {CLIENTS} updates, on {CPU.description}")
    for _ in range(3):
        began = time.perf_counter()
        expected, between = loop(start, ends, records), time.perf_counter()
        error, ended = (fast() - expected).abs().max(), time.perf_counter()
        slow, quick = between - began, ended - between
        print(f"loop {slow:.2f} s, cia {quick:.2f} s: {slow / quick:.1f} times; error {error:.0e}")


def peak_megabytes(rounds: int, clients: int, chunk: int) -> float:
    records, starts = pictures(256), loaders(rounds)
    with tempfile.TemporaryDirectory() as folder:
        signals = Signals(ARCHITECTURE, Runtime(CPU.device, chunk), Cache(Path(folder)))
        for start in starts:
            signals.cosines(start(), loaders(clients), records)
    return 1000 * peak_gigabytes()


if __name__ == "__main__":
    # Each in a new process, and before the timing: a child starts with its parent's peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in ((1, 32, 32), (4, 256, 32), (1, 256, 128)):
            peak = pool.submit(peak_megabytes, *case).result()
            print("{} round(s) x {} clients, chunk {}:".format(*case), f"{peak:.0f} MB at peak")
    speed()
