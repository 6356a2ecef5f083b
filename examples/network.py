"""A small network for a table, as you would give your own with --model examples/network.py:Net."""

from torch import nn


class Net(nn.Sequential):
    def __init__(self, in_features, classes):
        super().__init__(
            nn.Linear(in_features, 192),
            nn.ReLU(),
            nn.Linear(192, 128),
            nn.ReLU(),
            nn.Linear(128, classes),
        )
