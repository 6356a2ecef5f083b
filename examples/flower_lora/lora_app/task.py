"""A network that has learnt upright digits, and a LoRA that adapts it to mirrored ones."""

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLIENTS, EACH, PUBLIC = 3, 100, 300


def _part(rows, mirrored=True):
    digits = load_digits()
    chosen = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[rows]
    pixels = torch.tensor(digits.images, dtype=torch.float32)[chosen] / 16
    pixels = pixels.flip(-1) if mirrored else pixels
    return TensorDataset(pixels.flatten(1), torch.tensor(digits.target)[chosen])


def data_of(client):
    return _part(slice(PUBLIC + client * EACH, PUBLIC + (client + 1) * EACH))


def training_data():
    return [(*record, client) for client in range(CLIENTS) for record in data_of(client)]


def test_data():
    return _part(slice(PUBLIC + CLIENTS * EACH, None))


def model():
    """The base is the same wherever it is made, as one from a checkpoint would be."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        train(base, _part(slice(PUBLIC), mirrored=False), epochs=2)
        return get_peft_model(base, LoraConfig(r=8, target_modules=["0", "2"]))


def arrays_of(network):
    return [tensor.numpy() for tensor in get_peft_model_state_dict(network).values()]


def with_arrays(arrays):
    network = model()
    names = get_peft_model_state_dict(network)
    set_peft_model_state_dict(network, dict(zip(names, map(torch.tensor, arrays), strict=True)))
    return network


def train(network, data, epochs=10):
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(epochs):
        for inputs, labels in DataLoader(data, batch_size=20):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()
            optimiser.step()


def accuracy(network):
    inputs, labels = test_data().tensors
    return (network(inputs).argmax(dim=1) == labels).float().mean().item()
