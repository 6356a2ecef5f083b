"""The weights that a training began from, as `model.base` names them."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path
from cia_cli.base.hub import loading
from cia_cli.base.references import HUB_PREFIX, anchored, is_on_hub
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import skeleton
from cia_cli.models.names import matched
from cia_cli.models.precision import held_as
from cia_cli.models.pretrained import TIMM_PREFIX, hub_weights, kind_for, timm_weights
from cia_cli.models.saved import is_adapter, read_weights, timm_config
from cia_cli.schema.manifest import Architecture

TORCHVISION_PREFIX = "torchvision:"
_FILES = (".safetensors", ".npz", ".pt", ".pth", ".bin", ".ckpt")


def base_weights(architecture: Architecture, base: str) -> Weights:
    """The tensors that the base's files hold, under the model's names and in float32.

    What the base lacks, such as a new head, is left out. A shape may differ from the model's.
    """
    kind = kind_for(architecture) if is_on_hub(architecture.name) else None
    held, wanted = held_by(base, kind, held_as(architecture)), skeleton(architecture).state_dict()
    inside = _place_in(wanted, held)
    names = matched((inside + name for name in held), wanted)
    found = {names[inside + name]: each for name, each in held.items()}
    found = {name: found[name] for name in wanted if name in found}
    return {name: t.float() if t.is_floating_point() else t for name, t in found.items()}


def fitting_base(architecture: Architecture, base: str) -> Weights:
    """Those of the `base_weights` that have the model's shapes."""
    wanted, held = skeleton(architecture).state_dict(), base_weights(architecture, base)
    return {name: tensor for name, tensor in held.items() if tensor.shape == wanted[name].shape}


def is_public(base: str) -> bool:
    """Whether it is a name on a hub, and not a path on this machine."""
    return not Path(located(base).removeprefix(HUB_PREFIX)).is_absolute()


def located(base: str) -> str:
    """With its prefix, and in a form that holds from any directory. A file has no prefix."""
    if base.startswith((HUB_PREFIX, TIMM_PREFIX, TORCHVISION_PREFIX)):
        return anchored(base)
    if (path := user_path(base)).is_dir() and not (timm_config(path) or is_adapter(path)):
        return f"{HUB_PREFIX}{path.resolve()}"
    if path.exists() or path.suffix in _FILES or base.startswith(("/", ".", "~")):
        return str(path.absolute())
    return (TORCHVISION_PREFIX if _in_torchvision(base) else HUB_PREFIX) + base


def held_by(base: str, kind: str | None, dtype: torch.dtype) -> Weights:
    """Under the base's own names. The class `kind` loads a model of transformers, in `dtype`."""
    if is_on_hub(base := located(base)):
        return hub_weights(kind, base, dtype)
    if base.startswith(TIMM_PREFIX):
        return timm_weights(base)
    if not base.startswith(TORCHVISION_PREFIX):
        return read_weights(Path(base))
    if not (weights := _in_torchvision(name := base.removeprefix(TORCHVISION_PREFIX))):
        raise InputError(
            f"torchvision has no pretrained weights '{name}'.",
            "Name them as torchvision does, such as ResNet18_Weights.IMAGENET1K_V1.",
        )
    with loading(base, "Check the network, or give the weights as a safetensors file."):
        return dict(weights.get_state_dict(progress=False, check_hash=True, weights_only=True))


def _in_torchvision(name: str) -> Any:
    """The weights of that name, or the default ones of the model of that name."""
    if "/" in name:
        return None
    from torchvision import models

    try:
        return models.get_weight(name) if "." in name else models.get_model_weights(name)["DEFAULT"]
    except (ValueError, KeyError):
        return None


def _place_in(wanted: Collection[str], held: Collection[str]) -> str:
    """A user's model may keep the base as one of its parts, such as `backbone.`."""
    places = Counter({"": sum(name in wanted for name in matched(held, wanted).values())})
    for name in wanted:
        starts = (place + 1 for place, letter in enumerate(name) if letter == ".")
        places.update(name[:start] for start in starts if name[start:] in held)
    return places.most_common(1)[0][0]
