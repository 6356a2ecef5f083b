"""Normalisation layers. The gradient of the scale is the error times the normalised input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cia_cli.signals.factors import Built
from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Tap, summed_by_channel, summed_errors

Normaliser = Callable[[torch.Tensor], torch.Tensor]


@layer_rule(nn.LayerNorm, nn.RMSNorm, "timm.layers.norm.LayerNorm")
def layer_norm(layer: Any, tap: Tap, input: torch.Tensor) -> Any:
    outputs, shape = type(layer).forward(layer, input), layer.normalized_shape
    normalise = functional.rms_norm if isinstance(layer, nn.RMSNorm) else functional.layer_norm

    def read(inputs: torch.Tensor, errors: torch.Tensor) -> Built:
        return summed_errors(inputs, errors * normalise(inputs, shape, eps=layer.eps))

    if len(shape) == 1:
        tap.note(layer.weight, input, outputs, read)
        tap.note(getattr(layer, "bias", None), input, outputs, summed_errors)
    return outputs


@layer_rule(nn.GroupNorm)
def group_norm(layer: nn.GroupNorm, tap: Tap, input: torch.Tensor) -> Any:
    normalise = partial(functional.group_norm, num_groups=layer.num_groups, eps=layer.eps)
    return _by_channel(layer, tap, input, normalise)


@layer_rule(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def instance_norm(layer: Any, tap: Tap, input: torch.Tensor) -> Any:
    if layer.track_running_stats and not layer.training:
        return batch_norm(layer, tap, input)
    return _by_channel(layer, tap, input, partial(functional.instance_norm, eps=layer.eps))


@layer_rule(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
def batch_norm(layer: Any, tap: Tap, input: torch.Tensor) -> Any:
    """Only with fixed statistics does a record have a gradient of its own."""
    if layer.training or layer.running_mean is None:
        return type(layer).forward(layer, input)
    statistics = {"running_mean": layer.running_mean, "running_var": layer.running_var}
    normalise = partial(functional.batch_norm, **statistics, eps=layer.eps)
    return _by_channel(layer, tap, input, normalise)


def _by_channel(layer: Any, tap: Tap, input: torch.Tensor, normalise: Normaliser) -> Any:
    def read(inputs: torch.Tensor, errors: torch.Tensor) -> Built:
        normalised = normalise(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        return summed_by_channel(inputs, errors * normalised)

    outputs = type(layer).forward(layer, input)
    tap.note(layer.weight, input, outputs, read, axes=input.ndim - 1)
    tap.note(layer.bias, input, outputs, summed_by_channel, axes=input.ndim - 1)
    return outputs
