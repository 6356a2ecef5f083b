"""A large model from the hub takes its gradients in its checkpoint's 16-bit type.

An adapter's frozen base is also held in it. What trains, and so all `Weights`, stay float32. So do
passes without gradients: 16 bits blur a record's loss by as much as a light training lowers it.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cia_cli.base.hub import Parts, size_of
from cia_cli.base.references import is_on_hub
from cia_cli.base.runtime import Runtime
from cia_cli.schema.manifest import Architecture

# A smaller model takes less than 4 GB in float32, and runs in that throughout.
_LARGE = 10**9
_SCALE = 2**8
_HALF = (torch.bfloat16, torch.float16)
_NORMS = nn.LayerNorm | nn.GroupNorm | nn.modules.batchnorm._NormBase


def dtype_for(model: str) -> torch.dtype:
    """The type in which the model `hf:NAME` takes its gradients."""
    size = size_of(model)
    return size.dtype if size.entries >= _LARGE and size.dtype in _HALF else torch.float32


def dtype_of(architecture: Architecture) -> torch.dtype:
    """An adapter goes by its base, and a whole fine-tune by the type that it was saved in."""
    if not is_on_hub(architecture.name):
        return torch.float32
    parts = Parts(architecture.name, None if architecture.has_adapter else architecture.saved)
    return dtype_for(parts.home("AutoConfig"))


def held_as(architecture: Architecture) -> torch.dtype:
    """The type in which its pretrained tensors are loaded."""
    return dtype_of(architecture) if architecture.has_adapter else torch.float32


def multiply_in(dtype: torch.dtype, network: nn.Module) -> None:
    """Changes the `network`, whose frozen tensors may have that type already."""
    if dtype not in _HALF:
        return
    # torch's normalisations take inputs of either type only if their own tensors are float32.
    norms = (layer for layer in network.modules() if isinstance(layer, _NORMS))
    for part in (network, *norms):
        for tensor in part.state_dict(keep_vars=True).values():
            if tensor.dtype in _HALF:
                tensor.data = tensor.data.float()
    for layer in network.modules():
        if hasattr(layer, "lora_A"):
            # peft would keep a float32 copy of the layer's input for the backward pass.
            vars(layer)["cast_input_dtype_enabled"] = False
    vars(network)["forward"] = _Autocast(network, dtype)


def round_frozen(network: nn.Module, runtime: Runtime) -> None:
    """Rounds its frozen dense layers once, if there is room. Autocast would in every batch."""
    from transformers.pytorch_utils import Conv1D

    head = getattr(network, "get_output_embeddings", lambda: None)()
    dense = (m for m in network.modules() if type(m) in (nn.Linear, Conv1D))
    plain: list[Any] = [m for m in dense if m is not head and "forward" not in vars(m)]
    frozen = [layer for layer in plain if not layer.weight.requires_grad]
    if 4 * sum(layer.weight.nbytes for layer in frozen) < runtime.room:
        for layer in frozen:
            layer.weight = nn.Parameter(layer.weight.bfloat16(), requires_grad=False)


def loss_scale(network: nn.Module) -> int:
    """What a training multiplies its loss by, since small gradients underflow in float16."""
    forward = vars(network).get("forward")
    return _SCALE if isinstance(forward, _Autocast) and forward.dtype == torch.float16 else 1


class _Widened(TorchDispatchMode):
    """Computes in float32, and widens each 16-bit tensor only for the operation that reads it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.embedding.default:
            return _wide(op(*args, **kwargs or {}))
        # Views, writes and moves between devices must get the tensor itself.
        if not (op.is_view or op._schema.is_mutable or op is torch.ops.aten._to_copy.default):
            args = tree_map_only(torch.Tensor, _wide, args)
        return op(*args, **kwargs or {})


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor


class _Autocast:
    """Stands in for a network's `forward`, and follows the network into its copies."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        # `inspect.signature` looks for this name.
        self.__wrapped__, self.dtype = partial(type(network).forward, network), dtype

    def __call__(self, *given: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            with _Widened():  # type: ignore[no-untyped-call]
                return self.__wrapped__(*given, **named)
        inputs = next(each for each in tree_leaves((given, named)) if torch.is_tensor(each))
        # With the cache, two uses of a tied tensor would look like one in the graph.
        with torch.autocast(inputs.device.type, self.dtype, cache_enabled=False):
            return self.__wrapped__(*given, **named)
