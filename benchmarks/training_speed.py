"""Times `cia`'s training against a plain PyTorch loop on the same work.

Both train the `cifar10` profile's federation from the same split and first model, and measure the
global model after each round. `cia` also checksums and stores every update; the loop stores
nothing. Reading the data is timed for neither. They take turns, and the median counts.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from cia_cli import train
from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.profile import load_profile
from cia_cli.progress import Note


def plain_loop(plan: Plan) -> tuple[float, float]:
    """The seconds taken, and the final test accuracy."""
    device, options = plan.runtime.device, plan.profile.training

    def tensors(records):
        return records.inputs.contiguous().to(device), records.labels.to(device)

    clients = [tensors(records) for records in plan.federation().clients.values()]
    measured = [tensors(plan.members), tensors(plan.test_records)]
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).to(device)
    model.load_state_dict(dict(zip(model.state_dict(), plan.start.values(), strict=True)))

    began = time.perf_counter()
    for _ in plan.schedule:
        mean = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        for inputs, labels in clients:
            local = copy.deepcopy(model)
            sgd = torch.optim.SGD(local.parameters(), options.learning_rate, options.momentum)
            for _ in range(options.local_epochs):
                for rows in torch.randperm(len(labels), device=device).split(options.batch_size):
                    sgd.zero_grad()
                    nn.functional.cross_entropy(local(inputs[rows]), labels[rows]).backward()
                    sgd.step()
            for name, tensor in local.state_dict().items():
                mean[name] += tensor * len(labels) / len(plan.members)
        model.load_state_dict(mean)
        with torch.no_grad():
            for inputs, labels in measured:
                logits = torch.cat([model(batch) for batch in inputs.split(128)])
                accuracy = (logits.argmax(dim=1) == labels).float().mean().item()
    return time.perf_counter() - began, accuracy


def with_cia(settings: dict) -> tuple[float, float]:
    notes = []

    def listen(event):
        # The first note says that training starts.
        if isinstance(event, Note):
            notes.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        document = train("cifar10", settings=settings, out=Path(folder) / "run", progress=listen)
        return time.perf_counter() - notes[0], document.test_accuracy.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="as for cia fl train")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = {"data.source": options.data, "federation.rounds": options.rounds}
    profile = load_profile("cifar10", settings)
    plan = Plan.draw(profile, load_dataset(profile.data))
    turns = [(plain_loop(plan), with_cia(settings)) for _ in range(options.repeats)]

    print(f"{options.rounds} round(s) on {plan.runtime.description}")
    medians = []
    for name, results in zip(("plain loop", "cia"), zip(*turns, strict=True), strict=True):
        seconds = [each for each, _ in results]
        medians.append(statistics.median(seconds))
        each = ", ".join(f"{each:.1f}" for each in seconds)
        print(f"{name}: {medians[-1]:.1f} s ({each}), test accuracy {results[-1][1]:.1%}")
    print(f"cia is {medians[0] / medians[1]:.2f} times as fast")
