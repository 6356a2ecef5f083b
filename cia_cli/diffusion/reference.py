"""A model to compare the target with: its base, or a shadow that was tuned on other pictures."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import torch

from cia_cli.base.hashing import digest
from cia_cli.core.weights import Weights
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.weights import lora_layers, merged_weights, owners, plain_parameters

T = TypeVar("T")


class Reference:
    """A model that has not seen the pictures in question. It runs in the target's own layers.

    Args:
        target: The model under attack.
        weights: Those that differ from the target's without its LoRA, by part and name.
    """

    def __init__(self, target: Target, weights: Weights) -> None:
        self._target, self.weights = target, weights
        self._kept: tuple[object, Any] = (None, None)

    @cached_property
    def fingerprint(self) -> str:
        return digest(sorted(map(digest, self.weights.values())))

    def changes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each of the target's tensors less the reference's, where they differ."""
        plain = plain_parameters(self._target.pipeline)
        for name, tuned in merged_weights(self._target.pipeline):
            own = self.weights.get(name, plain[name].detach())
            if own.data_ptr() != tuned.data_ptr():
                change = tuned.float() - own.to(tuned.device, torch.float32)
                if change.any():
                    yield name, change

    @contextmanager
    def in_place(
        self, share: float = 1, shift: Mapping[str, torch.Tensor] | None = None, scale: float = 1
    ) -> Iterator[None]:
        """Inside the block the target has gone that `share` of the way to the reference.

        `scale` times the `shift` is added to the weights that it names. Each layer is changed only
        while it runs, so that no further copy of the model is held.
        """
        pipeline, shift = self._target.pipeline, shift or {}
        plain, layers = plain_parameters(pipeline), owners(pipeline)
        with ExitStack() as undo:
            for layer in lora_layers(pipeline).values():
                undo.callback(layer.scaling.update, dict(layer.scaling))
                layer.scaling.update({name: (1 - share) * by for name, by in layer.scaling.items()})
                if share == 1:
                    layer.enable_adapters(False)
                    undo.callback(layer.requires_grad_, False)
                    undo.callback(layer.enable_adapters, True)
            for name in self.weights.keys() | shift.keys():
                swap = _Swap(plain[name], self.weights.get(name), share, shift.get(name), scale)
                layer = layers[name]
                undo.enter_context(layer.register_forward_pre_hook(swap.put))
                undo.enter_context(layer.register_forward_hook(swap.restore, always_call=True))
            yield

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, or its last result if that was for the same `key`."""
        if self._kept[0] != key:
            self._kept = key, compute()
        return cast(T, self._kept[1])


@dataclass
class _Swap:
    parameter: torch.Tensor
    other: torch.Tensor | None
    share: float
    shift: torch.Tensor | None
    scale: float

    def put(self, *_: object) -> None:
        self._own = values = self.parameter.data
        if self.other is not None:
            other = self.other.to(values)
            values = other if self.share == 1 else values.lerp(other, self.share)
        if self.shift is not None:
            values = values.add(self.shift.to(values), alpha=self.scale)
        self.parameter.data = values

    def restore(self, *_: object) -> None:
        self.parameter.data = self._own
