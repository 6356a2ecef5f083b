"""Many crops of the same pictures, which share the work of a network's first convolutions.

A convolution without padding gives the crop of a picture what it gives that part of the whole. So
it is applied once to the whole, with dilation in place of stride, and the crops are cut out only
when the first layer comes that needs them apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.utils._pytree import tree_leaves, tree_map_only

from cia_cli.base.streamed import NEEDS_NO_VALUES

Pair = tuple[int, ...]

# Functions that treat each pixel alone, by their names without underscores at the ends.
_ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish tanh sigmoid"
_PIXELWISE = {
    *_ACTIVATIONS.split(),
    "add",
    "sub",
    "mul",
    "div",
    "float",
    "to",
    "clone",
    "contiguous",
}


@dataclass(frozen=True)
class Cuts:
    """Where the windows lie in their maps."""

    maps: Tensor
    """Pictures x channels x height x width."""
    corners: Tensor
    """For each window: its picture, its top and its left."""
    size: Pair
    steps: Pair = (1, 1)
    """How far apart a window's rows and columns lie."""

    def cut_out(self) -> Tensor:
        windows = self.maps.permute(0, 2, 3, 1)
        for axis, (size, step) in enumerate(zip(self.size, self.steps, strict=True)):
            windows = windows.unfold(axis + 1, step * (size - 1) + 1, 1)[..., ::step]
        return windows[self.corners.unbind(1)].contiguous()

    def scanned(
        self, scan: Callable[[Pair], Tensor], kernel: Any, stride: Any, gaps: Any
    ) -> "Cuts":
        """After a layer that `scan` applies to the maps at a stride of 1, given its dilation."""
        axes = list(zip(self.size, self.steps, *map(_pair, (kernel, stride, gaps)), strict=True))
        maps = scan(tuple(step * gap for _, step, _, _, gap in axes))
        size = tuple((n - gap * (k - 1) - 1) // s + 1 for n, _, k, s, gap in axes)
        return replace(self, maps=maps, size=size, steps=tuple(each[1] * each[3] for each in axes))


class Windows(Tensor):
    """To a network it is the batch of all the crops. Once they are cut out, it is nothing more."""

    state: Cuts | Tensor

    @staticmethod
    def __new__(cls: Any, cuts: Cuts) -> "Windows":
        maps = cuts.maps
        shape = len(cuts.corners), maps.shape[1], *cuts.size
        made: Windows = Tensor._make_wrapper_subclass(
            cls, shape, dtype=maps.dtype, device=maps.device
        )
        made.state = cuts
        return made

    def whole(self) -> Tensor:
        if isinstance(self.state, Cuts):
            self.state = self.state.cut_out()
        return self.state

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Windows) and isinstance(cuts := first.state, Cuts):
            if func in NEEDS_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if (after := _on_maps(func, cuts, args[1:], kwargs)) is not None:
                return first if after.maps is cuts.maps else Windows(after)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Windows, Windows.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_maps(func: Any, cuts: Cuts, args: Any, kwargs: Any) -> Cuts | None:
    """None if the function needs the crops apart, as it does to give each one's gradient."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if any(each.requires_grad or isinstance(each, Windows) for each in tensors):
        return None
    name = getattr(func, "__name__", "").strip("_")
    if name in _SCANNING:
        return _SCANNING[name](cuts, *args, **kwargs)
    if func is functional.batch_norm:
        is_pixelwise = not kwargs["training"]
    else:
        by_channel = (each.numel() in (1, *each.shape[-3:-2]) for each in tensors)
        is_pixelwise = name in _PIXELWISE and all(by_channel)
    return replace(cuts, maps=func(cuts.maps, *args, **kwargs)) if is_pixelwise else None


def _convolved(
    cuts: Cuts,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Cuts | None:
    def scan(gaps: Pair) -> Tensor:
        return functional.conv2d(cuts.maps, weight, bias, dilation=gaps, groups=groups)

    is_padded = padding not in ("valid", 0, (0, 0))
    return None if is_padded else cuts.scanned(scan, weight.shape[2:], stride, dilation)


def _pooled(
    cuts: Cuts,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Cuts | None:
    def scan(gaps: Pair) -> Tensor:
        return functional.max_pool2d(cuts.maps, kernel_size, 1, dilation=gaps)

    if padding not in (0, (0, 0)) or ceil_mode or return_indices:
        return None
    return cuts.scanned(scan, kernel_size, stride or kernel_size, dilation)


_SCANNING: dict[str, Callable[..., Cuts | None]] = {"conv2d": _convolved, "max_pool2d": _pooled}
