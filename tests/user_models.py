"""Models as users write them, which the tests name by reference."""

from types import SimpleNamespace

import torch
from torch import nn


def reference(name):
    return f"{__file__}:{name}"


class WithStatistics(nn.Module):
    """BatchNorm, an in-place ReLU, `view`, a grouped convolution and a buffer that is not saved."""

    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4)),
            *(nn.Conv2d(4, 4, 3, groups=2), nn.ReLU(inplace=True)),
        )
        self.head = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Linear(32, classes))
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, inputs):
        return self.head(self.features(inputs * self.scale).view(-1, 64))


class TiedAndFrozen(nn.Module):
    """Also a layer called twice, one whose weight is used directly, and one never used."""

    def __init__(self, in_features, classes):
        super().__init__()
        self.frozen = nn.Linear(in_features, 16).requires_grad_(False)
        self.first, self.second, self.twice, self.also, self.idle = (
            nn.Linear(16, 16) for _ in range(5)
        )
        self.second.weight = self.first.weight
        self.output = nn.Linear(16, classes)

    def forward(self, inputs):
        hidden = self.second(self.first(self.frozen(inputs)).tanh())
        hidden = self.also(self.twice(self.twice(hidden).tanh())) + hidden @ self.also.weight
        return self.output(hidden).squeeze()


class Transformer(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.words, self.places = nn.Embedding(200, 16), nn.Parameter(torch.randn(20, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.output = nn.Linear(16, classes)

    def forward(self, tokens):
        states = self.encoder(self.words(tokens) + self.places[: tokens.shape[1]])
        return SimpleNamespace(logits=self.output(states.mean(dim=1)))


def one_logit(in_features):
    return nn.Sequential(nn.Linear(in_features, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))


def logistic(in_features):
    return nn.Linear(in_features, 1)


def on_digits():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def wide():
    return nn.Sequential(nn.Linear(24, 256), nn.ReLU(), nn.Linear(256, 4))


def narrow():
    return nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 4))


def with_softmax():
    return wide().append(nn.Softmax(dim=1))


def with_dropout():
    return wide().insert(2, nn.Dropout())


def with_sigmoid():
    return one_logit(24).append(nn.Sigmoid())


class Augmented:
    def __len__(self):
        return 100

    def __getitem__(self, place):
        return torch.randn(24), place % 2


def jittered(row):
    return torch.tensor(list(row.values())) + torch.randn(1)
