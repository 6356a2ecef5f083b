"""A rule for each type of layer. LoRA needs none of its own: it is two dense layers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cia_cli.signals import fused
from cia_cli.signals.factors import Built, Factors, Lookups
from cia_cli.signals.tap import Folding, Tap, summed_by_channel, summed_errors

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)

_RULES: dict[str, Rule] = {}
Normaliser = Callable[[Tensor], Tensor]


def layer_rule(*types: type[nn.Module] | str) -> Callable[[RuleT], RuleT]:
    """Registers a function that runs in place of the `forward` of layers of those types.

    It is called as `rule(layer, tap, *args, **kwargs)`, returns what `forward` would, and notes
    each use of the layer's tensors on the `Tap`. A tensor with a use that is not noted goes
    through autograd, one record at a time.

    Args:
        types: Classes, or their full names where importing them would be slow.

    Example:
        @layer_rule(Projection)
        def projection(layer, tap, inputs):
            return tap.linear(inputs, layer.matrix, None)
    """

    def register(rule: RuleT) -> RuleT:
        _RULES.update({each if isinstance(each, str) else _name(each): rule for each in types})
        return rule

    return register


def rule_for(layer: nn.Module) -> Rule | None:
    """A subclass has its parent's rule for as long as it computes as its parent does."""
    if "forward" in vars(layer):
        return None
    for kind in type(layer).__mro__:
        if _name(kind) in _RULES or {"forward", "_conv_forward"} & vars(kind).keys():
            return _RULES.get(_name(kind))
    return None


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


layer_rule(nn.MultiheadAttention)(fused.attention)
layer_rule(nn.RNN, nn.GRU, nn.LSTM)(fused.recurrent)


@layer_rule(nn.Linear)
def linear(layer: nn.Linear, tap: Tap, input: Tensor) -> Tensor:
    """Every axis of the input but the last counts records or positions."""
    return tap.linear(input, layer.weight, layer.bias)


@layer_rule("transformers.pytorch_utils.Conv1D")
def transposed_linear(layer: Any, tap: Tap, x: Tensor) -> Tensor:
    """GPT-2's dense layer, which stores its weight as inputs x outputs."""
    outputs: Tensor = type(layer).forward(layer, x)
    tap.note(layer.weight, x, outputs, Factors, folding=Folding(order=(1, 0)), any_type=True)
    tap.note(layer.bias, x, outputs, summed_errors)
    return outputs


@layer_rule(nn.Embedding)
def embedding(layer: nn.Embedding, tap: Tap, input: Tensor) -> Tensor:
    """A token adds the error at its position to its own row."""

    def read(tokens: Tensor, errors: Tensor) -> Lookups:
        if layer.padding_idx is not None:
            errors = errors * (tokens != layer.padding_idx)[..., None]
        return Lookups(tokens.long(), errors, layer.num_embeddings)

    outputs = nn.Embedding.forward(layer, input)
    if not layer.scale_grad_by_freq:
        tap.note(layer.weight, input, outputs, read)
    return outputs


@layer_rule(nn.LayerNorm, nn.RMSNorm, "timm.layers.norm.LayerNorm")
def layer_norm(layer: Any, tap: Tap, input: Tensor) -> Any:
    """As in every normalisation, the scale's gradient is the error times the normalised input."""
    outputs, shape = type(layer).forward(layer, input), layer.normalized_shape
    normalise = functional.rms_norm if isinstance(layer, nn.RMSNorm) else functional.layer_norm

    def read(inputs: Tensor, errors: Tensor) -> Built:
        return summed_errors(inputs, errors * normalise(inputs, shape, eps=layer.eps))

    if len(shape) == 1:
        tap.note(layer.weight, input, outputs, read)
        tap.note(getattr(layer, "bias", None), input, outputs, summed_errors)
    return outputs


@layer_rule(nn.GroupNorm)
def group_norm(layer: nn.GroupNorm, tap: Tap, input: Tensor) -> Any:
    normalise = partial(functional.group_norm, num_groups=layer.num_groups, eps=layer.eps)
    return _by_channel(layer, tap, input, normalise)


@layer_rule(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def instance_norm(layer: Any, tap: Tap, input: Tensor) -> Any:
    if layer.track_running_stats and not layer.training:
        return batch_norm(layer, tap, input)
    return _by_channel(layer, tap, input, partial(functional.instance_norm, eps=layer.eps))


@layer_rule(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
def batch_norm(layer: Any, tap: Tap, input: Tensor) -> Any:
    """Only with fixed statistics does a record have a gradient of its own."""
    if layer.training or layer.running_mean is None:
        return type(layer).forward(layer, input)
    statistics = {"running_mean": layer.running_mean, "running_var": layer.running_var}
    normalise = partial(functional.batch_norm, **statistics, eps=layer.eps)
    return _by_channel(layer, tap, input, normalise)


def _by_channel(layer: Any, tap: Tap, input: Tensor, normalise: Normaliser) -> Any:
    def read(inputs: Tensor, errors: Tensor) -> Built:
        normalised = normalise(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        return summed_by_channel(inputs, errors * normalised)

    outputs = type(layer).forward(layer, input)
    tap.note(layer.weight, input, outputs, read, axes=input.ndim - 1)
    tap.note(layer.bias, input, outputs, summed_by_channel, axes=input.ndim - 1)
    return outputs


@layer_rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
@layer_rule(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
def convolution(layer: Any, tap: Tap, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Its positions are the patches that the kernel meets."""
    outputs = type(layer).forward(layer, input, *args, **kwargs)
    axes = len(layer.kernel_size)
    # A transposed convolution's gradient is a convolution's, with inputs and errors swapped.
    scanned, placed = (outputs, input) if layer.transposed else (input, outputs)
    places = placed.shape[-axes:]
    taps = _live_taps(layer, scanned.shape[-axes:], places)

    def read(inputs: Tensor, errors: Tensor) -> Factors | Built:
        if layer.transposed:
            inputs, errors = errors, inputs
        patches = _patches(layer, inputs, places, taps)
        errors = errors.movedim(2, -1).flatten(1, -2)
        if layer.groups == 1:
            return Factors(patches.flatten(2), errors)
        errors, patches = (each.unflatten(-1, (layer.groups, -1)) for each in (errors, patches))
        return Built(torch.einsum("npgo,nptgi->ngoti", errors, patches).flatten(3).flatten(1, 2))

    folding = Folding(order=(0, *range(2, axes + 2), 1), window=(slice(None), slice(None), *taps))
    tap.note(layer.weight, input, outputs, read, axes=axes + 1, folding=folding, any_type=True)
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


def _patches(layer: Any, inputs: Tensor, places: torch.Size, taps: tuple[slice, ...]) -> Tensor:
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
