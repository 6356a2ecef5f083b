"""The model and the data: scikit-learn's digits, at three hospitals of different sizes."""

import torch
from sklearn.datasets import load_digits
from torch import nn

SITES = {"north": slice(0, 60), "south": slice(60, 160), "west": slice(160, 300)}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def _records(rows):
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    return [(torch.tensor(pixels[row] / 16).float(), int(digits[row])) for row in order[rows]]


def data_of(site):
    return _records(SITES[site])


def training_data():
    return [(*record, site) for site in SITES for record in data_of(site)]


def test_data():
    return _records(slice(300, None))


def train(model, data):
    """Returns the number of steps."""
    batches = 10 * list(torch.utils.data.DataLoader(data, batch_size=20))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, labels in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    return len(batches)
