"""`--lora-rank`: a frozen base, and small matrices beside its layers that train in its place."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn

from cia_cli.base.hub import loading
from cia_cli.schema.profile import Lora


def add_adapter(network: nn.Module, lora: Lora, whole: Collection[str]) -> None:
    """`whole` names tensors that train as they are. The state dict leaves out the frozen base."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    kept = {
        tensor
        for name, tensor in network.named_parameters(remove_duplicate=False)
        if name in whole or any(f".{layer}." in f".{name}" for layer in lora.also_train)
    }
    targets = [each for each in lora.targets if each != "all-linear"]
    usual = USUAL_TARGETS.get(getattr(getattr(network, "config", None), "model_type", None))
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets or (not lora.targets and usual) or _dense_layers(network, kept),
        use_rslora=lora.rslora,
        use_dora=lora.dora,
    )
    with loading("the adapter", """Name its layers: --set 'model.lora.targets=["a", "b"]'."""):
        inject_adapter_in_model(config, network)
    for tensor in kept:
        tensor.requires_grad_()
    every = network.named_parameters(remove_duplicate=False)
    base = frozenset(name for name, tensor in every if not tensor.requires_grad)
    network.register_state_dict_post_hook(_Without(base))
    network.register_load_state_dict_post_hook(partial(_may_lack, base))


def _dense_layers(network: nn.Module, kept: Collection[nn.Parameter]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    head = getattr(network, "get_output_embeddings", lambda: None)()
    return [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head and layer.weight not in kept
    ]


class _Without:
    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def __call__(self, network: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name in self._names:
            del state[prefix + name]


def _may_lack(names: frozenset[str], network: nn.Module, found: Any) -> None:
    found.missing_keys[:] = [name for name in found.missing_keys if name not in names]
