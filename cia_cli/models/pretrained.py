"""Models that start from pretrained weights: transformers' (`hf:NAME`) and timm's (`timm:NAME`)."""

import inspect
from difflib import get_close_matches
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub, is_for_pictures, model_from_hub, padding_token
from cia_cli.base.references import users_code
from cia_cli.core.records import MASK, lengths_of
from cia_cli.core.task import FORMS
from cia_cli.schema.manifest import Architecture

# Each new width of batch costs the layer rules a check, so widths come in steps.
_WIDTH_STEP = 4
TIMM_PREFIX = "timm:"


def hub_model(architecture: Architecture) -> tuple[nn.Module, list[str]]:
    """From the hub or a folder. Also gives the tensors that must train: a head, or new ones."""
    name, form, options = architecture.name, FORMS[architecture.labels], dict[str, Any]()
    if (pictures := is_for_pictures(name)) != (len(architecture.input_shape) == 3):
        raise InputError(
            f"{name} takes {'pictures' if pictures else 'text'}, and these records have shape "
            f"{architecture.input_shape}.",
            "Name the column with --input, or choose another --model.",
        )
    kind = form.hub_head or ("ImageClassification" if pictures else "SequenceClassification")
    if not form.generates:
        options = {"num_labels": architecture.classes, "ignore_mismatched_sizes": True}
    network, report = model_from_hub(f"AutoModelFor{kind}", name, **options)
    new = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    if form.generates and new:
        raise InputError(
            f"{name} lacks {len(new)} of a language model's tensors, such as {min(new)}.",
            "Name a causal language model, such as hf:distilbert/distilgpt2.",
        )
    network.config.use_cache = False
    if pictures:
        _take_pictures(network, architecture)
    else:
        _take_tokens(network, name)
    body = set(network.base_model.parameters())
    tensors = network.named_parameters()
    return network, [n for n, t in tensors if n in new or not (form.generates or t in body)]


def _take_tokens(network: Any, name: str) -> None:
    if network.config.pad_token_id is None and hasattr(network, "score"):
        # A decoder classifies by the last token before the padding.
        network.config.pad_token_id = padding_token(name)
    network.register_forward_pre_hook(partial(_trimmed, _counts_from_0(network)), with_kwargs=True)


@torch.no_grad()
def _counts_from_0(network: Any) -> bool:
    if "position_ids" not in inspect.signature(network.forward).parameters:
        return False
    tokens, positions = torch.arange(4, 8)[None], torch.arange(4)[None]
    return torch.equal(network(tokens).logits, network(tokens, position_ids=positions).logits)


def _trimmed(
    with_positions: bool, network: nn.Module, given: Any, named: dict[str, torch.Tensor]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Cuts off the padding that the whole batch has."""
    if MASK not in named:
        return given, named
    width = -(-int(lengths_of(named[MASK]).max()) // _WIDTH_STEP) * _WIDTH_STEP
    named = {name: tensor[:, :width] for name, tensor in named.items()}
    if with_positions:
        # One row for the whole batch would hide each record's part of the table's gradient.
        positions = torch.arange(named[MASK].shape[1], device=named[MASK].device)
        named.setdefault("position_ids", positions.expand_as(named[MASK]))
    return given, named


def _take_pictures(network: nn.Module, architecture: Architecture) -> None:
    """Bytes get the processor's treatment here, so that they stay small and can be augmented."""
    if architecture.preprocessed:
        return
    process = partial(from_hub("AutoImageProcessor", architecture.name), return_tensors="pt")
    blank = torch.zeros(1, 3, *architecture.input_shape[1:], dtype=torch.uint8)
    if process(blank)["pixel_values"].shape == blank.shape:
        process = partial(process, do_resize=False, do_center_crop=False)
    elif FORMS[architecture.labels].masks:
        process = partial(process, do_center_crop=False)
    network.register_forward_pre_hook(partial(_processed, process))


def _processed(process: Any, network: nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
    pixels = ((given[0] + 1) * 127.5).round().to(torch.uint8).expand(-1, 3, -1, -1)
    values: torch.Tensor = process(pixels, input_data_format="channels_first")["pixel_values"]
    return values.contiguous()


def timm_model(architecture: Architecture, pretrained: bool) -> nn.Module:
    """The head is new unless the classes are as many as it was trained on."""
    import timm

    name = architecture.name.removeprefix(TIMM_PREFIX).removeprefix("timm/")
    tagged = timm.list_pretrained()
    known = [*tagged, *{each.partition(".")[0] for each in tagged}]
    # timm would also take a hub's repository or a folder here, and a run may come from anyone.
    if name not in known:
        nearest = get_close_matches(name, known, n=3)
        raise InputError(
            f"timm has no pretrained model '{name}'.",
            f"Did you mean {' or '.join(nearest)}?" if nearest else "See timm.list_pretrained().",
        )
    if len(shape := architecture.input_shape) != 3:
        raise InputError(
            f"{architecture.name} takes pictures, and these records have shape {shape}.",
            "Use --model mlp.",
        )
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": architecture.classes}
    if config.fixed_input_size:
        options["img_size"] = shape[1:]
    if pretrained:
        options["pretrained_cfg_overlay"] = {"file": _download(config), "custom_load": False}
    with users_code(f"Making the model {architecture.name}", "Choose another with --model."):
        return cast(nn.Module, timm.create_model(name, pretrained=pretrained, **options))


def _download(config: Any) -> str:
    """Only safetensors. Left to itself, timm falls back on a pickle."""
    from huggingface_hub import hf_hub_download

    remedy = "Check the network, or name a model that is in the Hugging Face cache."
    with users_code(f"Downloading {config.hf_hub_id}/model.safetensors", remedy):
        return hf_hub_download(config.hf_hub_id, "model.safetensors")
