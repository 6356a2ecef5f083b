"""Makes a model that was set up for training run plainly, with its tensors' names unchanged."""

from typing import Any

import torch
from torch import nn

_HALF = (torch.bfloat16, torch.float16)


class _Plain(nn.Module):
    """Stands where a wrapper stood, and only calls the model."""

    def __init__(self, name: str, model: nn.Module) -> None:
        super().__init__()
        self._modules[name] = model

    def forward(self, *given: Any, **named: Any) -> Any:
        return next(self.children())(*given, **named)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(next(self.children()), name)


def unwrapped(network: nn.Module) -> nn.Module:
    """Without compilation, replicas, hooks of Opacus and kernels of the hub, and in float32."""
    network = _without_wrappers(network)
    for layer in network.modules():
        if getattr(layer, "use_kernels", False) is True and hasattr(layer, "set_use_kernels"):
            layer.set_use_kernels(False)  # type: ignore[operator]
        if any(each.dtype in _HALF for each in layer.parameters(recurse=False)):
            # The model's own code may go on casting what it hands to its layers.
            layer.register_forward_pre_hook(_widen_inputs)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()
    return network


def _without_wrappers(network: nn.Module) -> nn.Module:
    # Known by their parts, since importing Opacus or the compiler takes seconds.
    children = dict(network.named_children())
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = _Plain("module", network.module)
    elif "_orig_mod" in children:
        network = _Plain("_orig_mod", children["_orig_mod"])
    elif "_module" in children and hasattr(type(network), "to_standard_module"):
        network = _Plain("_module", network.to_standard_module())  # type: ignore[operator]
    for name, child in list(network.named_children()):
        if (plain := _without_wrappers(child)) is not child:
            network.add_module(name, plain)
    return network


def _widen_inputs(layer: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.float() if getattr(each, "dtype", None) in _HALF else each for each in given)
