"""The gradient norms of many records, and `ti-ga` on many pictures."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from opacus import GradSampleModule
from torch.nn.functional import cross_entropy

from benchmarks.lines import Options, Row, as_vector, compared, timed
from benchmarks.peers import baselines
from cia_cli import t2i
from cia_cli.core.records import Records
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals.gradients import gradient_norms
from cia_cli.signals.passes import Passes

PICTURES = 16


def gradients(options: Options) -> Iterator[Row]:
    """On random pictures, as the time does not depend on the values."""
    runtime, architecture = options.runtime, choose_architecture("cnn", (3, 32, 32), 10)
    weights, count = initial_weights(architecture, 0, runtime), options.records
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    records = Records(pixels, torch.randint(10, (count,))).to(runtime.device)

    def loop(records: Records) -> torch.Tensor:
        model, norms = baselines.cnn(as_vector(weights), runtime.device), []
        for one in records.batches(1):
            each = torch.autograd.grad(
                cross_entropy(model(one.inputs), one.labels), model.parameters()
            )
            norms.append(torch.nn.utils.get_total_norm(each))
        return torch.stack(norms).mean()

    def opacus(records: Records) -> torch.Tensor:
        plain, norms = baselines.cnn(as_vector(weights), runtime.device), []
        model = GradSampleModule(plain, loss_reduction="sum")
        for batch in records.batches(runtime.batch_size):
            model.zero_grad(set_to_none=True)
            with warnings.catch_warnings(action="ignore"):
                cross_entropy(
                    model(batch.inputs.contiguous()), batch.labels, reduction="sum"
                ).backward()
            layers = [each.grad_sample.flatten(1).norm(dim=1) for each in model.parameters()]
            norms.append(torch.stack(layers).norm(dim=0))
        return torch.cat(norms).mean()

    def ours(records: Records) -> torch.Tensor:
        network = build(architecture, weights, runtime)
        return gradient_norms(Passes.of(network, records, runtime), records).norm(dim=1).mean()

    for warm_up in (loop, opacus, ours):
        warm_up(records[: runtime.batch_size])
    fast, name = timed(lambda: ours(records)), f"Gradient signals of {count:,} records"
    yield compared(name, "loop", timed(lambda: loop(records)), fast, "mean norm")
    yield compared(name, "Opacus", timed(lambda: opacus(records)), fast, "mean norm")


def ti_ga(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        testbed = options.testbed or Path(t2i.make_testbed(out=Path(folder, "bed")).testbed)
        pictures = sorted(testbed.glob("calibration/*/*.png"))[:PICTURES]
        own = {key: value for key, value in options.settings.items() if key.startswith("t2i.")}

        def attack(batch_size: int) -> float:
            with patch.dict(os.environ, CIA_RUNS=f"{folder}/{batch_size}"):
                settings = own | {"runtime.batch_size": batch_size}
                found = t2i.infer(pictures, model=str(testbed / "model"), settings=settings).images
            return sum(each.score for each in found) / len(found)

        sides = timed(lambda: attack(1)), timed(lambda: attack(options.runtime.batch_size))
    yield compared(f"`ti-ga` on {len(pictures)} pictures", "one at a time", *sides, "mean score")
