"""An adapter that peft saved, put on its base by peft."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.hub import loading
from cia_cli.core.weights import Weights, half_type
from cia_cli.models.freezing import leave_out_frozen
from cia_cli.models.loaded import own
from cia_cli.models.names import UNUSED
from cia_cli.models.saved import read_weights

_LOADER = "_cia_adapter_loader"
_MERGE = "Merge it into its base with merge_and_unload(), save that, and give the new folder."
_OTHER_BASE = "Name the base that it was trained on with --base."
# These act in the forward pass of peft's wrapper, load further files, or import what they name.
_NOT_IN_LAYERS = ("alora_invocation_tokens", "arrow_config", "megatron_config", "poly_type")


def adapter_config(folder: Path) -> Any:
    with loading(f"the adapter in {folder}", "Save it again, or upgrade peft."):
        from peft import PeftConfig

        config: Any = PeftConfig.from_pretrained(str(folder))
        method = config.peft_type.value
    unusual = [key for key in _NOT_IN_LAYERS if getattr(config, key, None)]
    if config.is_prompt_learning or method == "XLORA" or unusual:
        raise InputError(
            f"The adapter in {folder} ({', '.join([method, *unusual])}) works outside the "
            "model's layers, which cia cannot follow.",
            "Audit its outputs with --predictions, or give a model of your own that applies it, "
            "with --model path.py:factory and its weights in one file.",
        )
    config.inference_mode = False
    if getattr(config, "init_lora_weights", True) is False:
        config.init_lora_weights = True  # A start that was drawn at random is known to nobody.
    return config


def may_rewrite_base(folder: Path) -> bool:
    """Some adapters begin by taking a part out of their base's tensors, as PiSSA and OLoRA do."""
    config = adapter_config(folder)
    return not (config.peft_type == "LORA" and config.init_lora_weights in (True, "gaussian"))


def outputs_in(weights: Weights) -> int | None:
    """How many outputs the head has, if the adapter holds one."""
    heads = (n for n in weights if {"classifier", "score"} & {*n.split(".")} and "lora_" not in n)
    return min((len(weights[name]) for name in heads if weights[name].ndim > 1), default=None)


def add_saved_adapter(network: Any, folder: Path, new: Collection[str]) -> None:
    """Adds it as its training began. `new` names the tensors that the base's files lack."""
    from peft import get_peft_model

    config, saved = adapter_config(folder), read_weights(folder)
    drawn = {tensor for name, tensor in network.named_parameters() if name in new}
    plain = {name.replace(".base_layer.", "."): tensor for name, tensor in saved.items()}
    public = _resize_embeddings(network, plain)
    every = network.named_parameters("base_model.model", remove_duplicate=False)
    written = {tensor: tensor.dtype for name, tensor in every if name in plain}
    with loading(f"the adapter in {folder}", f"{_OTHER_BASE} Or: {_MERGE}"):
        wrapper = get_peft_model(network, config)

    # A closure, since copies of the network share a function, and would copy the wrapper.
    def load(weights: Weights) -> set[torch.Tensor]:
        return _load(wrapper, weights, folder)

    for tensor in {*written, *(each for each in network.parameters() if each.requires_grad)}:
        own(tensor)
    start = {t: t.detach().clone() for t in network.parameters() if t.requires_grad}
    loaded = load(saved)
    for name, tensor in network.named_parameters():
        if tensor in drawn and tensor not in loaded and UNUSED not in name:
            raise InputError(
                f"Neither the adapter in {folder} nor its base holds {name}.",
                f"{_OTHER_BASE} If that is right, save the whole model. {_MERGE}",
            )
    with torch.no_grad():
        for tensor, first in start.items():
            tensor.copy_(first)
        # peft also saves embeddings that were only resized. Those that changed have trained.
        for tensor, first in public.items():
            rows, first = tensor[: len(first)], first.float()
            if not (
                rows.equal(first) or rows.equal(first.to(half_type(rows) or rows.dtype).float())
            ):
                rows.copy_(first)
                tensor.requires_grad_()
    for tensor, dtype in written.items():
        if not tensor.requires_grad:
            tensor.data = tensor.data.to(dtype)
    vars(network)[_LOADER] = load
    leave_out_frozen(network)


def as_loaded(prototype: nn.Module, weights: Weights) -> Weights:
    """The state dict that peft makes of an adapter's file. Other weights stay as they are."""
    load, state = vars(prototype).get(_LOADER), prototype.state_dict()
    if load is None or weights.keys() <= state.keys():
        return weights
    start = {name: tensor.clone() for name, tensor in state.items()}
    try:
        load(weights)
        return {name: tensor.clone() for name, tensor in prototype.state_dict().items()}
    finally:
        prototype.load_state_dict(start)


def _load(wrapper: Any, weights: Weights, folder: Path) -> set[torch.Tensor]:
    """Gives the tensors that were set. peft itself passes over names that do not fit."""
    from peft import set_peft_model_state_dict

    with loading(f"the adapter in {folder}", _OTHER_BASE):
        result = set_peft_model_state_dict(wrapper, weights)
    tensors, missing = (
        dict(wrapper.named_parameters(remove_duplicate=False)),
        {*result.missing_keys},
    )
    loaded = {tensor for name, tensor in tensors.items() if name not in missing}
    lacking = [name for name, t in tensors.items() if t.requires_grad and t not in loaded]
    # With a resized embedding, peft saves the unused original beside the copy that trained.
    strangers = [name for name in result.unexpected_keys if ".modules_to_save." not in name]
    if lacking or strangers:
        problem = f"lacks {lacking[0]}" if lacking else f"has no place for {strangers[0]}"
        raise InputError(f"The adapter in {folder} {problem} on this base.", _OTHER_BASE)
    return loaded


def _resize_embeddings(network: Any, plain: Weights) -> dict[torch.Tensor, torch.Tensor]:
    """Makes room for added tokens. Gives each table that was saved, with the base's rows of it."""
    tables = {}
    if hasattr(network.config.get_text_config(), "vocab_size"):
        layers = network.get_input_embeddings(), network.get_output_embeddings()
        tables = {name: layer for name, layer in network.named_modules() if layer in layers}
    rows = {n: len(plain[key]) for n in tables if (key := f"base_model.model.{n}.weight") in plain}
    before = {name: tables[name].weight.detach()[: rows[name]].clone() for name in rows}
    if rows:
        network.resize_token_embeddings(max(rows.values()), mean_resizing=False)
    return {network.get_submodule(name).weight: first for name, first in before.items()}
