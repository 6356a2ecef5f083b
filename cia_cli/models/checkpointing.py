"""Trades time for memory: a network's blocks are computed again in the backward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._pytree import tree_leaves

# The layer rules take these apart in the first forward pass, so a second would save other tensors.
_TAKEN_APART = nn.MultiheadAttention | nn.RNNBase


def checkpoint(network: nn.Module) -> bool:
    """Switches it on for a built `network`, in any mode. False if that has no repeated blocks."""
    blocks = list(_blocks(network))
    for block in blocks:
        vars(block)["forward"] = partial(_run, block)
    return bool(blocks)


def _blocks(layer: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts that have layers of their own, and stand in a list with their like."""
    is_list = isinstance(layer, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, layer.children()))
    for child in layer.children():
        # transformers marks its blocks, and a model of its may have several kinds.
        is_marked = any(
            kind.__name__ == "GradientCheckpointingLayer" for kind in type(child).__mro__
        )
        if (is_marked or (is_list and kinds[type(child)] > 1)) and _can_repeat(child):
            yield child
        else:
            yield from _blocks(child)


def _can_repeat(block: nn.Module) -> bool:
    own = vars(block).get("forward")
    return (
        type(block).forward is not nn.Module.forward
        and (own is None or getattr(own, "func", None) is _run)
        and any(True for child in block.children() for _ in child.parameters())
        and not any(isinstance(layer, _TAKEN_APART) for layer in block.modules())
    )


def _run(block: nn.Module, *given: Any, **named: Any) -> Any:
    forward = partial(type(block).forward, block, **named)
    if not torch.is_grad_enabled():
        return forward(*given)
    inputs = next(each for each in tree_leaves((given, named)) if torch.is_tensor(each))
    again = _Again(block, inputs.device)
    return torch.utils.checkpoint.checkpoint(
        forward, *given, use_reentrant=False, context_fn=lambda: (nullcontext(), again)
    )


class _Again:
    """Lends a training block spare buffers, since BatchNorm would count its batch twice.

    It also repeats the `device`'s random draws. torch does that only on CUDA, and only for tensors
    that are given in order.
    """

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._layers = [each for each in block.modules() if each.training and each._buffers]
        self._device, self._draws = device, block.training and device.type != "cpu"
        self._first = self._state() if self._draws else None

    def __enter__(self) -> None:
        self._kept = [dict(layer._buffers) for layer in self._layers]
        for layer in self._layers:
            layer._buffers |= {name: each.clone() for name, each in layer.named_buffers("", False)}
        if self._draws:
            self._latest = self._state()
            torch.get_device_module(self._device).set_rng_state(self._first, self._device)

    def __exit__(self, *_: object) -> None:
        for layer, buffers in zip(self._layers, self._kept, strict=True):
            layer._buffers |= buffers
        if self._draws:
            torch.get_device_module(self._device).set_rng_state(self._latest, self._device)

    def _state(self) -> Any:
        return torch.get_device_module(self._device).get_rng_state(self._device)
