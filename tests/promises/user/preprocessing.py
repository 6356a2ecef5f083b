"""The preprocessing that stored/every-key.toml names."""

import torch


def as_vector(record):
    return torch.tensor([float(record["a"]), float(record["b"])])
