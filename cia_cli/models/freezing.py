"""The parts of a model that train: `training.train_only`, and the adapter of `--lora-rank`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.hub import loading
from cia_cli.schema.profile import Lora


def freeze_all_but(network: nn.Module, patterns: Sequence[str]) -> nn.Module:
    """A pattern is the name of a tensor or of a layer, with `*` for any text."""
    tensors, kept = dict(network.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        forms = pattern, f"{pattern.rstrip('.')}.*"
        matching = {t for name, t in tensors.items() if any(fnmatchcase(name, f) for f in forms)}
        if not any(tensor.requires_grad for tensor in matching):
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors))
            raise InputError(
                f"training.train_only has '{pattern}', which matches nothing that can be trained.",
                f"The model's last layers are: {', '.join(layers[-12:])}. A * stands for any text.",
            )
        kept |= matching
    for tensor in set(tensors.values()) - kept if patterns else ():
        tensor.requires_grad_(False)
    return network


def add_adapter(network: nn.Module, lora: Lora, whole: Collection[str]) -> None:
    """Freezes the base, and puts small matrices beside its layers that train in its place.

    `whole` names tensors that train as they are. The state dict leaves out the frozen base.
    """
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    tensors = dict(network.named_parameters(remove_duplicate=False))
    in_layers = {n for n in tensors for layer in lora.also_train if f".{layer}." in f".{n}"}
    kept = {tensor for name, tensor in tensors.items() if name in whole or name in in_layers}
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
    leave_out_frozen(network)


def leave_out_frozen(network: nn.Module) -> None:
    """From now on, the state dict has none of the parameters that are frozen."""
    every = network.named_parameters(remove_duplicate=False)
    base = frozenset(name for name, tensor in every if not tensor.requires_grad)
    network.register_state_dict_post_hook(partial(_leave_out, base))
    network.register_load_state_dict_post_hook(partial(_may_lack, base))


def _dense_layers(network: nn.Module, kept: Collection[nn.Parameter]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    head = getattr(network, "get_output_embeddings", lambda: None)()
    dense = {n: each for n, each in network.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    return [name for name, layer in dense.items() if layer is not head and layer.weight not in kept]


def _leave_out(names: frozenset[str], network: nn.Module, state: Any, prefix: str, _: Any) -> None:
    for name in names:
        del state[prefix + name]


def _may_lack(names: frozenset[str], network: nn.Module, found: Any) -> None:
    found.missing_keys[:] = [name for name in found.missing_keys if name not in names]
