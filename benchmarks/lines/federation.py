"""The paper's federation. Every side starts from one split and one model, and measures the global
model after each round. `cia` also checksums and stores every update. Reading data is not timed.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.lines import Options, Row, as_arrays, as_vector, compared
from benchmarks.peers import baselines, run_peer
from cia_cli import train
from cia_cli.base.progress import Note
from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.plain import Classification


def on_cpu(options: Options) -> Iterator[Row]:
    settings = _settings(options, 10) | {"runtime.device": "cpu"}
    work, name = _work(settings), f"CPU: the federation, {options.rounds} round(s)"
    plain, ours = baselines.plain_federation(work, "cpu"), _with_cia(settings)
    yield compared(name, "plain loop", plain, ours, "accuracy")
    for peer in ("flower", "pfl"):
        yield compared(name, peer, run_peer(peer, work, options.peers), ours, "accuracy")


def stacked(options: Options) -> Iterator[Row]:
    for clients in (10, 100):
        settings = _settings(options, clients) | {"runtime.trainer": "stacked"}
        plain = baselines.plain_federation(_work(settings), options.runtime.device)
        name = f"Stacked: the federation, K = {clients}"
        yield compared(name, "plain loop", plain, _with_cia(settings), "accuracy")


def _settings(options: Options, clients: int) -> dict:
    size = {"federation.rounds": options.rounds, "federation.clients": clients}
    return {"data.source": options.data, **size, **options.settings}


def _work(settings: dict) -> dict:
    profile = load_profile("cifar10", settings)
    plan = Plan.draw(profile, load_dataset(profile, Classification()))
    clients = {f"client {name}": plan.dataset.records[rows] for name, rows in plan.holdings.items()}
    sizes = {"clients": len(clients), "rounds": len(plan.schedule)}
    parts = as_arrays(members=plan.members, test=plan.test_records, **clients)
    return parts | as_vector(plan.start) | sizes


def _with_cia(settings: dict) -> dict:
    starts = []

    def listen(event: object) -> None:
        if isinstance(event, Note) and event.text.startswith("Training"):
            starts.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        document = train("cifar10", settings=settings, out=Path(folder, "run"), progress=listen)
        return {"seconds": time.perf_counter() - starts[0], "quality": document.test_accuracy.value}
