"""`--model timm:NAME`: one of timm's networks, which starts from its pretrained weights."""

from difflib import get_close_matches
from typing import Any

from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.references import users_code
from cia_cli.schema.manifest import Architecture

PREFIX = "timm:"


def create(architecture: Architecture, pretrained: bool) -> nn.Module:
    """The head is new unless the classes are as many as it was trained on."""
    import timm

    name = architecture.name.removeprefix(PREFIX).removeprefix("timm/")
    # timm would also take a hub's repository or a folder here, and a run may come from anyone.
    if name not in _names():
        nearest = get_close_matches(name, _names(), n=3)
        raise InputError(
            f"timm has no pretrained model '{name}'.",
            f"Did you mean {' or '.join(nearest)}?" if nearest else "See timm.list_pretrained().",
        )
    if len(architecture.input_shape) != 3:
        raise InputError(
            f"{architecture.name} takes pictures, and these records have shape "
            f"{architecture.input_shape}.",
            "Use --model mlp.",
        )
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": architecture.classes}
    if config.fixed_input_size:
        options["img_size"] = architecture.input_shape[1:]
    if pretrained:
        options["pretrained_cfg_overlay"] = {"file": _download(config), "custom_load": False}
    with users_code(f"Making the model {architecture.name}", "Choose another with --model."):
        network: nn.Module = timm.create_model(name, pretrained=pretrained, **options)
    return network


def _names() -> list[str]:
    import timm

    tagged = timm.list_pretrained()
    return [*tagged, *{name.partition(".")[0] for name in tagged}]


def _download(config: Any) -> str:
    """Only safetensors. Left to itself, timm falls back on a pickle."""
    from huggingface_hub import hf_hub_download

    remedy = "Check the network, or name a model that is in the Hugging Face cache."
    with users_code(f"Downloading {config.hf_hub_id}/model.safetensors", remedy):
        return hf_hub_download(config.hf_hub_id, "model.safetensors")
