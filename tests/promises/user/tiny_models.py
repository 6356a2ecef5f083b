"""Models small enough to store. Stored runs name them, so they must never change."""

from torch import nn


def dense(input_shape, classes):
    features = 1
    for side in input_shape:
        features *= side
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 12), nn.ReLU(), nn.Linear(12, classes))


class Words(nn.Module):
    def __init__(self, vocabulary, classes):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 4, padding_idx=0)
        self.output = nn.Linear(4, classes)

    def forward(self, words):
        return self.output(self.embedding(words).mean(dim=1))
