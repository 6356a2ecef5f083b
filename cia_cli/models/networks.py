"""The networks, by name."""

import math
from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from cia_cli.errors import InputError

_SMALLEST_UNPADDED_SIDE = 16


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two 5x5 convolutions, then 512, 128 and the classes. Small pictures are padded."""
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(
            f"The model cnn takes pictures of 4x4 or more, and these records have shape {shape}.",
            "Use --model mlp.",
        )
    channels, *sides = shape
    padding = 0 if min(sides) >= _SMALLEST_UNPADDED_SIDE else 2
    for _ in range(2):
        sides = [(side + 2 * padding - 4) // 2 for side in sides]
    # ReLU and max-pooling commute, and pooling first leaves ReLU a quarter of the work.
    layers = OrderedDict(
        conv1=nn.Conv2d(channels, 32, 5, padding=padding),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 5, padding=padding),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
    )
    return nn.Sequential(layers | _dense(64 * math.prod(sides), classes))


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The dense layers of the CNN, straight on the inputs."""
    return nn.Sequential(_dense(math.prod(shape), classes))


def _dense(features: int, classes: int) -> OrderedDict[str, nn.Module]:
    return OrderedDict(
        flatten=nn.Flatten(),
        dense1=nn.Linear(features, 512),
        relu3=nn.ReLU(),
        dense2=nn.Linear(512, 128),
        relu4=nn.ReLU(),
        output=nn.Linear(128, classes),
    )


NETWORKS: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {"cnn": cnn, "mlp": mlp}
