"""Records a federation that is trained by a plain PyTorch loop, and audits it.

python examples/plain_loop.py
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cia_cli

CLIENTS, ROUNDS = ("north", "south", "west"), 6

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
pixels = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
labels = torch.tensor(digits.target)[order]
held = dict(zip(CLIENTS, torch.arange(600).chunk(len(CLIENTS)), strict=True))


def make_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def members():
    return [(pixels[row], labels[row], name) for name, rows in held.items() for row in rows]


def non_members():
    return TensorDataset(pixels[600:], labels[600:])


def train_locally(model, rows):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        for inputs, targets in DataLoader(TensorDataset(pixels[rows], labels[rows]), 32, True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step()
    return model.state_dict()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = make_model()
    with cia_cli.Recorder() as recorder:
        for _ in range(ROUNDS):
            recorder.start_round(model)
            states = []
            for name, rows in held.items():
                states.append(train_locally(copy.deepcopy(model), rows))
                recorder.add_update(name, states[-1], count=len(rows))
            model.load_state_dict({k: sum(s[k] for s in states) / len(states) for k in states[0]})
            accuracy = (model(pixels[600:]).argmax(dim=1) == labels[600:]).float().mean()
            recorder.end_round(model, accuracy=accuracy.item())

    audit = cia_cli.audit(
        recorder.folder,
        model=f"{__file__}:make_model",
        members=f"{__file__}:members",
        non_members=f"{__file__}:non_members",
        settings={"data.client_column": "client"},
        quick=True,
    )
    for adversary in audit.adversaries:
        print(f"{adversary.name}: {adversary.verdict}")
    print(audit.report)
