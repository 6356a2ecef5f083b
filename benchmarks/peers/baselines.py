"""The paper's CNN and its training as a textbook would write them. Nothing here is from `cia`.

The peers' scripts import this too. Each takes the path of an .npz of work, and prints one line of
JSON last.
"""

import copy
import json
import sys
import time

import numpy as np
import torch
from torch import nn

LEARNING_RATE, MOMENTUM, BATCH_SIZE, LOCAL_EPOCHS = 0.01, 0.9, 64, 5


def cnn(work=None, device="cpu"):
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    if work is not None:
        nn.utils.vector_to_parameters(torch.tensor(work["weights"]), model.parameters())
    return model.to(device)


def part(work, name, device="cpu"):
    pixels, labels = (torch.tensor(work[f"{name} {each}"], device=device) for each in "xy")
    return pixels / 127.5 - 1, labels


def train(model, inputs, labels, epochs=LOCAL_EPOCHS):
    optimiser = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels), device=labels.device).split(BATCH_SIZE):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimiser.step()
    return model


@torch.no_grad()
def accuracy(model, *parts):
    """Measures each part, as `cia` does after a round, and gives the last one's."""
    for inputs, labels in parts:
        logits = torch.cat([model(batch) for batch in inputs.split(128)])
        result = (logits.argmax(dim=1) == labels).float().mean().item()
    return result


def plain_federation(work, device):
    clients = [part(work, f"client {n}", device) for n in range(work["clients"])]
    measured = [part(work, name, device) for name in ("members", "test")]
    model = cnn(work, device)
    train(cnn(work, device), *clients[0], epochs=1)
    began = time.perf_counter()
    for _ in range(work["rounds"]):
        mean = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        for inputs, labels in clients:
            for name, tensor in train(copy.deepcopy(model), inputs, labels).state_dict().items():
                mean[name] += tensor * len(labels) / len(measured[0][1])
        model.load_state_dict(mean)
        quality = accuracy(model, *measured)
    return {"seconds": time.perf_counter() - began, "quality": quality}


def given_work():
    return dict(np.load(sys.argv[1]))


def report(began, quality):
    print(json.dumps({"seconds": time.perf_counter() - began, "quality": quality}), flush=True)
