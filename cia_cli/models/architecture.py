"""Builds a network from its description, and moves weights in and out of it."""

import torch
from torch import nn

from cia_cli.errors import unknown_name
from cia_cli.models.networks import NETWORKS
from cia_cli.runs.manifest import Architecture
from cia_cli.runtime import Runtime

Weights = dict[str, torch.Tensor]
"""A state dict on the CPU."""


def choose_architecture(name: str, input_shape: tuple[int, ...], classes: int) -> Architecture:
    if name == "auto":
        name = "cnn" if len(input_shape) == 3 else "mlp"
    if name not in NETWORKS:
        raise unknown_name("model", name, ["auto", *NETWORKS])
    return Architecture(name=name, input_shape=input_shape, classes=classes)


def initial_weights(architecture: Architecture, seed: int, runtime: Runtime) -> Weights:
    # Drawn on the CPU, so that every device starts from the same model.
    with runtime.seeded(seed):
        return weights_of(_network(architecture))


def build(architecture: Architecture, weights: Weights, runtime: Runtime) -> nn.Module:
    """The network with a copy of `weights`, on the runtime's device, in evaluation mode."""
    with torch.device("meta"):
        network = _network(architecture)
    network.to_empty(device=runtime.device).load_state_dict(weights)
    # Channels-last is the layout that the convolution kernels work in.
    return network.to(memory_format=torch.channels_last).eval()


def weights_of(network: nn.Module) -> Weights:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }


def size_in_bytes(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def is_finite(weights: Weights) -> bool:
    return all(tensor.isfinite().all() for tensor in weights.values())


def _network(architecture: Architecture) -> nn.Module:
    return NETWORKS[architecture.name](architecture.input_shape, architecture.classes)
