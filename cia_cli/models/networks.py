"""The networks, by name."""

import math
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.schema.manifest import Architecture

_SMALLEST_UNPADDED_SIDE, _SMALLEST_UNPADDED_FACE = 16, 22
_WORD_WIDTH, _STATE_WIDTH = 100, 128


def cnn(architecture: Architecture) -> nn.Module:
    """Two 5x5 convolutions, then 512, 128 and the classes. Small pictures are padded."""
    layers, features = _convolutions(architecture, (32, 64), 5, _SMALLEST_UNPADDED_SIDE)
    return nn.Sequential(layers | _dense(features, architecture.classes))


def mlp(architecture: Architecture) -> nn.Module:
    """The dense layers of the CNN, straight on the inputs."""
    if architecture.vocabulary:
        raise InputError(
            "The model mlp takes numbers, and these records are text.", "Use --model gru."
        )
    return nn.Sequential(_dense(math.prod(architecture.input_shape), architecture.classes))


def face_cnn(architecture: Architecture) -> nn.Module:
    """Melis et al.'s: three 3x3 convolutions with pooling, then 256 and the classes."""
    layers, features = _convolutions(architecture, (32, 64, 128), 3, _SMALLEST_UNPADDED_FACE)
    layers.update(flatten=nn.Flatten(), dense=nn.Linear(features, 256), relu4=nn.ReLU())
    layers["output"] = nn.Linear(256, architecture.classes)
    # From torch's smaller default, plain SGD at 0.01 takes thousands of steps to get going.
    for layer in layers.values():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layers)


def photo_cnn(architecture: Architecture) -> nn.Module:
    """Strided convolutions with GroupNorm down to 4x4, then 256 and the classes.

    Twice the side adds one convolution, where `cnn` gets four times as large.
    """
    channels, *sides = _picture_shape(architecture, smallest=8)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    number, width, kernel, stride = 1, 32, 7, 4
    while max(sides) > 4:
        layers[f"conv{number}"] = nn.Conv2d(channels, width, kernel, stride, kernel // 2)
        layers[f"norm{number}"], layers[f"relu{number}"] = nn.GroupNorm(4, width), nn.ReLU()
        channels, sides = width, [math.ceil(side / stride) for side in sides]
        number, width, kernel, stride = number + 1, min(2 * width, 128), 3, 2
    layers.update(flatten=nn.Flatten(), dense=nn.Linear(channels * math.prod(sides), 256))
    layers.update(relu=nn.ReLU(), output=nn.Linear(256, architecture.classes))
    return nn.Sequential(layers)


class Gru(nn.Module):
    """An embedding, and a GRU whose outputs are averaged over the words.

    Read at its last state alone, it would move early words by less than float32 can show.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        if not architecture.vocabulary:
            raise InputError(
                "The model gru takes text, and these records are none.",
                "Name the column of text with --input, or choose another --model.",
            )
        self.embedding = nn.Embedding(architecture.vocabulary, _WORD_WIDTH, padding_idx=0)
        self.gru = nn.GRU(_WORD_WIDTH, _STATE_WIDTH, batch_first=True)
        self.output = nn.Linear(_STATE_WIDTH, architecture.classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens[:, : int((tokens > 0).sum(dim=1).max())]
        is_word = (tokens > 0).unsqueeze(2)
        states, _ = self.gru(self.embedding(tokens))
        logits: torch.Tensor = self.output((states * is_word).sum(dim=1) / is_word.sum(dim=1))
        return logits


class UNet(nn.Module):
    """Two steps down and two up, with 16, 32 and 64 channels."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels, *_ = _picture_shape(architecture, smallest=4)
        self.down = nn.ModuleList(map(_block, (channels, 16, 32), (16, 32, 64)))
        self.up = nn.ModuleList(map(_block, (64 + 32, 32 + 16), (32, 16)))
        self.output = nn.Conv2d(16, architecture.classes, 1)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        levels = [self.down[0](pictures)]
        for block in self.down[1:]:
            levels.append(block(nn.functional.max_pool2d(levels[-1], 2)))
        values = levels.pop()
        for block, skipped in zip(self.up, reversed(levels), strict=True):
            larger = nn.functional.interpolate(values, skipped.shape[2:])
            values = block(torch.cat([larger, skipped], dim=1))
        logits: torch.Tensor = self.output(values)
        return logits


def _convolutions(
    architecture: Architecture, widths: tuple[int, ...], kernel: int, smallest_unpadded: int
) -> tuple[OrderedDict[str, nn.Module], int]:
    """A convolution with pooling for each of the `widths`, and the number of their outputs."""
    channels, *sides = _picture_shape(architecture, smallest=2 ** len(widths))
    padding = 0 if min(sides) >= smallest_unpadded else kernel // 2
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, width in enumerate(widths, start=1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, kernel, padding=padding)
        # ReLU and max-pooling commute, and pooling first leaves ReLU a quarter of the work.
        layers[f"pool{number}"], layers[f"relu{number}"] = nn.MaxPool2d(2), nn.ReLU()
        channels, sides = width, [(side + 2 * padding - kernel + 1) // 2 for side in sides]
    return layers, channels * math.prod(sides)


def _block(inputs: int, outputs: int) -> nn.Module:
    def layer(width: int) -> list[nn.Module]:
        return [nn.Conv2d(width, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()]

    return nn.Sequential(*layer(inputs), *layer(outputs))


def _picture_shape(architecture: Architecture, smallest: int) -> tuple[int, ...]:
    shape = architecture.input_shape
    if len(shape) != 3 or min(shape[1:]) < smallest:
        raise InputError(
            f"The model {architecture.name} takes pictures of {smallest}x{smallest} or more, and "
            f"these records have shape {shape}.",
            f"Use --model {'gru' if architecture.vocabulary else 'mlp'}.",
        )
    return shape


def _dense(features: int, classes: int) -> OrderedDict[str, nn.Module]:
    return OrderedDict(
        flatten=nn.Flatten(),
        dense1=nn.Linear(features, 512),
        relu3=nn.ReLU(),
        dense2=nn.Linear(512, 128),
        relu4=nn.ReLU(),
        output=nn.Linear(128, classes),
    )


NETWORKS: dict[str, Callable[[Architecture], nn.Module]] = {
    "cnn": cnn,
    "mlp": mlp,
    "face-cnn": face_cnn,
    "photo-cnn": photo_cnn,
    "gru": Gru,
    "unet": UNet,
}
