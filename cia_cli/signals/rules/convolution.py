"""Convolutions of one to three axes. Their positions are the patches that the kernel meets."""

from typing import Any

import torch
from torch import nn

from cia_cli.signals.factors import Built, Factors
from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Folding, Tap, summed_by_channel


@layer_rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
@layer_rule(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
def convolution(layer: Any, tap: Tap, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    outputs = type(layer).forward(layer, input, *args, **kwargs)
    axes = len(layer.kernel_size)
    # A transposed convolution's gradient is a convolution's, with inputs and errors swapped.
    scanned, placed = (outputs, input) if layer.transposed else (input, outputs)
    places = placed.shape[-axes:]
    taps = _live_taps(layer, scanned.shape[-axes:], places)

    def read(inputs: torch.Tensor, errors: torch.Tensor) -> Factors | Built:
        if layer.transposed:
            inputs, errors = errors, inputs
        patches = _patches(layer, inputs, places, taps)
        errors = errors.movedim(2, -1).flatten(1, -2)
        if layer.groups == 1:
            return Factors(patches.flatten(2), errors)
        errors, patches = (each.unflatten(-1, (layer.groups, -1)) for each in (errors, patches))
        return Built(torch.einsum("npgo,nptgi->ngoti", errors, patches).flatten(3).flatten(1, 2))

    folding = Folding(order=(0, *range(2, axes + 2), 1), window=(slice(None), slice(None), *taps))
    tap.note(layer.weight, input, outputs, read, axes=axes + 1, folding=folding)
    tap.note(layer.bias, input, outputs, summed_by_channel, axes=axes + 1)
    return outputs


def _margins(layer: Any) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(layer.padding, str):
        return [(each, each) for each in layer.padding]
    spans = (d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True))
    return [(s // 2, s - s // 2) if layer.padding == "same" else (0, 0) for s in spans]


def _live_taps(layer: Any, sides: torch.Size, places: torch.Size) -> tuple[slice, ...]:
    """The kernel less its outer taps that only ever meet padding: 8 of 9 on a map of 1 x 1."""
    # A text's length can change from batch to batch, and a gradient's shape must not.
    if layer.padding_mode != "zeros" or len(sides) == 1:
        return (slice(None),) * len(sides)
    taps = []
    for axis, (before, _) in enumerate(_margins(layer)):
        size, step = layer.kernel_size[axis], layer.dilation[axis]
        reach = (places[axis] - 1) * layer.stride[axis]
        live = [tap for tap in range(size) if -reach <= tap * step - before < sides[axis]]
        taps.append(slice(live[0], live[-1] + 1) if live else slice(0, size))
    return tuple(taps)


def _patches(
    layer: Any, inputs: torch.Tensor, places: torch.Size, taps: tuple[slice, ...]
) -> torch.Tensor:
    """Records x positions x taps x channels. `unfold` is slow on channels-last data."""
    maps = inputs.flatten(0, 1)
    if any(margins := [side for pair in reversed(_margins(layer)) for side in pair]):
        maps = nn.functional.pad(maps, margins, layer.padding_mode.replace("zeros", "constant"))
    windows = maps.movedim(1, -1).contiguous()
    for axis, (size, step) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
        windows = windows.unfold(axis + 1, step * (size - 1) + 1, layer.stride[axis])
        windows = windows.narrow(axis + 1, 0, places[axis])[..., ::step][..., taps[axis]]
    windows = windows.movedim(len(places) + 1, -1)
    return windows.reshape(len(inputs), inputs.shape[1] * places.numel(), -1, maps.shape[1])
