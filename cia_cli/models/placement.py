"""Where an adapter's frozen base lies: on the device, and what does not fit there, beside it.

All that trains stays on the runtime's device, with the layers' inputs and outputs.
"""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from cia_cli.base.batching import OutOfMemoryError
from cia_cli.base.hub import size_of
from cia_cli.base.memory import free_memory
from cia_cli.base.parallel import team
from cia_cli.base.runtime import Runtime
from cia_cli.models.checkpointing import checkpoint
from cia_cli.models.precision import held_as
from cia_cli.schema.manifest import Architecture

_HOST = torch.device("cpu")
# The shares of a device's room that weights may take: if all then fit, and if they are spread.
_AT_MOST, _IF_SPREAD = 0.9, 0.6
_REMEDY = "Use a device with more memory or a smaller model, or raise runtime.memory_gb."


def require_room(architecture: Architecture, runtime: Runtime) -> None:
    """Refuses a model from the hub whose weights alone are too much, before they are fetched."""
    needed = size_of(architecture.name).entries * held_as(architecture).itemsize
    there_is = runtime.capacity
    if architecture.has_adapter:
        there_is += sum(_rooms_beside(runtime).values())
    if needed > there_is:
        adapter = " An adapter needs less, since its base is not widened or copied."
        raise OutOfMemoryError(
            f"The model's weights take {needed / 1e9:.3g} GB, and there are "
            f"{there_is / 1e9:.3g} GB for them.",
            _REMEDY + adapter * (not architecture.has_adapter),
        )


@dataclass(frozen=True)
class Placed:
    """The frozen tensors of a network, moved once for all its copies."""

    tensors: dict[nn.Parameter, torch.Tensor]
    elsewhere: dict[str, torch.device]
    """The layers that are not on the `device`."""
    device: torch.device

    @classmethod
    def of(cls, network: nn.Module, base: list[nn.Parameter], runtime: Runtime) -> "Placed":
        elsewhere = _spread(network, base, runtime) if base else {}
        homes = {
            t: at for n, at in elsewhere.items() for t in network.get_submodule(n).parameters()
        }
        moved = {each: each.data.to(homes.get(each, runtime.device)) for each in base}
        return cls(moved, elsewhere, runtime.device)

    def copy(self, original: nn.Module, unset: Iterable[nn.Parameter]) -> nn.Module:
        """On the device. The `unset` tensors get no values, since the caller has them."""
        blank = {each: torch.empty_like(each, device=self.device) for each in unset}
        made: dict[int, torch.Tensor] = {
            id(each): nn.Parameter(values, each.requires_grad)
            for each, values in (self.tensors | blank).items()
        }
        if not self.elsewhere:
            return copy.deepcopy(original, made).to(self.device)
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        for each in (*original.parameters(), *original.buffers()):
            if id(each) not in made:
                made[id(each)] = own = copy.deepcopy(each)
                own.data = own.data.to(self.device)
        network = copy.deepcopy(original, made)
        for name, home in self.elsewhere.items():
            # Another GPU computes its layers itself. The host lends their tensors for each call.
            lent = home == _HOST
            hook = AlignDevicesHook(self.device if lent else home, lent, io_same_device=True)
            add_hook_to_module(network.get_submodule(name), hook)
        if _HOST in self.elsewhere.values():
            checkpoint(network)  # Otherwise autograd would keep all that was lent.
        return network


def _rooms_beside(runtime: Runtime) -> dict[torch.device, int]:
    """The bytes on the other GPUs, and then on the host."""
    if not runtime.has_own_memory:
        return {}
    # In a launch, the other GPUs have processes of their own.
    others = runtime.other_devices if team.size() == 1 else []
    return {each: replace(runtime, device=each).room for each in others} | {_HOST: free_memory()}


def _spread(
    network: nn.Module, base: list[nn.Parameter], runtime: Runtime
) -> dict[str, torch.device]:
    needed, room = sum(each.nbytes for each in base), runtime.room
    if needed <= _AT_MOST * room or not (beside := _rooms_beside(runtime)):
        return {}
    from accelerate import infer_auto_device_map

    layers = _movable(network, set(base))
    fixed = needed - sum(t.nbytes for layer in layers.values() for t in layer.parameters())
    rooms = {runtime.device: max(_IF_SPREAD * room - fixed, 0)}
    rooms |= {device: _AT_MOST * each for device, each in beside.items()}
    # Accelerate knows GPUs by numbers, and fills them in their order.
    devices = {"cpu" if each == _HOST else place: each for place, each in enumerate(rooms)}
    budgets = {key: int(rooms[each]) for key, each in devices.items()}
    found = infer_auto_device_map(nn.ModuleList(layers.values()), budgets, clean_result=False)
    if fixed > room or "disk" in found.values():
        raise OutOfMemoryError(
            f"The model's weights take {needed / 1e9:.3g} GB, of which {fixed / 1e9:.3g} GB must "
            f"lie on the device. It has room for {room / 1e9:.3g} GB, and there are "
            f"{sum(beside.values()) / 1e9:.3g} GB beside it.",
            _REMEDY,
        )
    homes = (devices[found.get(str(place), found.get("", 0))] for place in range(len(layers)))
    return {name: home for name, home in zip(layers, homes, strict=True) if home != runtime.device}


def _movable(network: nn.Module, base: set[nn.Parameter]) -> dict[str, nn.Module]:
    """The frozen layers with matrices that nothing but their own `forward` reads."""
    uses = Counter(each for _, each in network.named_parameters(remove_duplicate=False))
    # The loss reads the head, and adapters other than a plain LoRA read the layer beneath them.
    read = {getattr(network, "get_output_embeddings", lambda: None)()}
    for layer in network.modules():
        if hasattr(layer, "base_layer") and getattr(layer, "lora_variant", True):
            read.add(layer.base_layer)

    def is_movable(layer: nn.Module) -> bool:
        tensors = list(layer.parameters())
        if (
            layer in read
            or isinstance(layer, nn.Embedding)
            or [*layer.children(), *layer.buffers()]
        ):
            return False
        return any(t.ndim > 1 for t in tensors) and all(t in base and uses[t] == 1 for t in tensors)

    return {name: layer for name, layer in network.named_modules() if is_movable(layer)}
