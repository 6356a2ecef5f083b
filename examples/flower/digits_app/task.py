"""The model and the data: scikit-learn's digits, dealt out to three clients."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLIENTS, EACH = 3, 100


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(64, 256), nn.Linear(256, 10)

    def forward(self, inputs):
        return self.output(self.hidden(inputs.view(-1, 64)).relu())


def _part(rows):
    digits = load_digits()
    chosen = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[rows]
    pixels = torch.tensor(digits.images, dtype=torch.float32) / 16
    return TensorDataset(pixels[chosen], torch.tensor(digits.target)[chosen])


def data_of(client):
    return _part(slice(client * EACH, (client + 1) * EACH))


def test_data():
    return _part(slice(CLIENTS * EACH, None))


def training_data():
    return [(*record, client) for client in range(CLIENTS) for record in data_of(client)]


def train(model, data):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        for inputs, labels in DataLoader(data, batch_size=20):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()


def accuracy(model):
    inputs, labels = test_data().tensors
    return (model(inputs).argmax(dim=1) == labels).float().mean().item()
