"""Builds a network from its description, and moves weights in and out of it."""

import torch
from torch import nn

from cia_cli.base.errors import unknown_name
from cia_cli.base.references import is_reference
from cia_cli.base.runtime import Runtime
from cia_cli.core.weights import Weights
from cia_cli.models import custom
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.manifest import Architecture


def choose_architecture(
    name: str,
    input_shape: tuple[int, ...],
    classes: int,
    vocabulary: int | None = None,
    for_pictures: str = "cnn",
) -> Architecture:
    if name == "auto":
        name = "gru" if vocabulary else for_pictures if len(input_shape) == 3 else "mlp"
    name = name.removeprefix("torchvision.").removeprefix("models.") if ":" not in name else name
    if not (name in NETWORKS or is_reference(name) or name in custom.torchvision_names()):
        error = unknown_name("model", name, ["auto", *NETWORKS, "resnet18"])
        error.remedy += (
            " Or give another torchvision name, package.module:factory or path.py:factory."
        )
        raise error
    return Architecture(name=name, input_shape=input_shape, classes=classes, vocabulary=vocabulary)


def initial_weights(architecture: Architecture, seed: int, runtime: Runtime) -> Weights:
    built_in = NETWORKS.get(architecture.name)
    # Drawn on the CPU, so that every device starts from the same model.
    with runtime.seeded(seed):
        return weights_of(built_in(architecture) if built_in else custom.create(architecture))


def skeleton(architecture: Architecture) -> nn.Module:
    """The network for a look at its layers. Do not change it or rely on its weights."""
    if architecture.name not in NETWORKS:
        return custom.prototype(architecture)
    with torch.device("meta"):
        return NETWORKS[architecture.name](architecture)


def identity_of(architecture: Architecture) -> object:
    """For cache keys. A user's model can change under its name, so its code counts too."""
    if not is_reference(architecture.name):
        return architecture
    return architecture, custom.source_code(architecture)


def build(architecture: Architecture, weights: Weights, runtime: Runtime) -> nn.Module:
    """The network with a copy of `weights`, on the runtime's device, in evaluation mode."""
    if architecture.name not in NETWORKS:
        return custom.with_weights(architecture, weights).to(runtime.device).eval()
    network = skeleton(architecture)
    network.to_empty(device=runtime.device).load_state_dict(weights)
    # Channels-last is the layout that the convolution kernels work in.
    return network.to(memory_format=torch.channels_last).eval()


def weights_of(network: nn.Module) -> Weights:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }
