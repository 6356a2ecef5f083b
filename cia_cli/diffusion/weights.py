"""A pipeline's weights under the names that they have without a LoRA.

A name begins with its part, as in `unet.conv_in.weight`.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from cia_cli.base.hashing import digest

DENOISERS = ("unet", "transformer")
TEXT_ENCODER = re.compile(r"text_encoder(_\d)?")


def denoiser_name(pipeline: Any) -> str:
    return next(name for name in DENOISERS if name in vars(pipeline))


def text_encoders(pipeline: Any) -> dict[str, Any]:
    names = sorted(filter(TEXT_ENCODER.fullmatch, vars(pipeline)))
    return {name: part for name in names if (part := getattr(pipeline, name)) is not None}


def tuned_parts(pipeline: Any) -> dict[str, Any]:
    """The denoiser, and then the text encoders."""
    name = denoiser_name(pipeline)
    return {name: getattr(pipeline, name)} | text_encoders(pipeline)


def weights_digest(model: nn.Module) -> str:
    """Leaves out the layers' names, which libraries change: a calibration must outlive that."""
    return digest(sorted(digest(weights) for weights in model.parameters()))


def is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def lora_layers(pipeline: Any) -> dict[str, Any]:
    return {
        f"{owner}.{name}": layer
        for owner, part in tuned_parts(pipeline).items()
        for name, layer in part.named_modules()
        if is_lora(layer)
    }


def plain_weights(pipeline: Any) -> dict[str, nn.Parameter]:
    """All but a LoRA's."""
    layers = owners(pipeline).items()
    return {name: layer.get_parameter(name.rpartition(".")[2]) for name, layer in layers}


def owners(pipeline: Any) -> dict[str, nn.Module]:
    """The layer of each of those parameters."""
    return {
        f"{owner}.{name.replace('.base_layer', '')}": part.get_submodule(name.rpartition(".")[0])
        for owner, part in tuned_parts(pipeline).items()
        for name, _ in part.named_parameters(remove_duplicate=False)
        if ".lora_" not in name
    }


def merged_weights(
    pipeline: Any, pattern: str | re.Pattern[str] = ""
) -> Iterator[tuple[str, torch.Tensor]]:
    """With the LoRA added in, one at a time."""
    layers = {f"{name}.weight": layer for name, layer in lora_layers(pipeline).items()}
    for name, parameter in plain_weights(pipeline).items():
        if re.search(pattern, name):
            yield name, merged(layers[name]) if name in layers else parameter.detach()


def merged(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight.detach().float() + lora_change(layer)
    for each in layer.lora_magnitude_vector.values():
        weight = with_magnitudes(weight, each.weight.detach())
    return weight


def lora_change(layer: Any) -> torch.Tensor:
    (adapter,) = layer.lora_A
    down, up = (each[adapter].weight.detach().float() for each in (layer.lora_A, layer.lora_B))
    change: torch.Tensor = layer.scaling[adapter] * up.flatten(1) @ down.flatten(1)
    return change.view(layer.weight.shape)


def with_magnitudes(weight: torch.Tensor, magnitudes: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """DoRA sets the length of each slice along that axis."""
    others = [each for each in range(weight.ndim) if each != axis]
    lengths = torch.linalg.vector_norm(weight, dim=others, keepdim=True).clamp_min(1e-12)
    scaled: torch.Tensor = weight * magnitudes.to(weight).reshape(lengths.shape) / lengths
    return scaled
