"""Reads a base or a shadow, and keeps only the weights in which it differs from the target."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from cia_cli.base.errors import InputError
from cia_cli.core.weights import Weights
from cia_cli.diffusion.hub import loading
from cia_cli.diffusion.loading import read_pipeline, scheduler_of
from cia_cli.diffusion.lora import add_lora, is_lora_file
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.reference import Reference
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.weights import DENOISER, merged_weights, plain_parameters

TRAINED_ON = "cia shadow"
"""In the metadata of a shadow that `calibrate` trained: the digests of its pictures. The file holds
what differs from the base."""
_REMEDY = (
    "Give the model that the fine-tuning started from with --base, and a like one as --shadow."
)


def load_reference(
    target: Target, model: str, base: str | None, shadow: str | None, options: PipelineOptions
) -> Reference:
    """The `shadow` if there is one, and otherwise the `base`. That is `model` under a LoRA."""
    # The target's own files say nothing of another model's variant or autoencoder.
    options = options.model_copy(update={"variant": None} if base != model else {})
    adds_to_base = shadow is None or is_lora_file(shadow) or trained_on(shadow)
    if shadow and not adds_to_base:
        weights = _differing(target, shadow, None, options)
    elif base is None:
        raise InputError(f"The shadow {shadow} holds only a change to its base.", "Give --base.")
    elif shadow and is_lora_file(shadow):
        weights = _differing(target, base, shadow, options)
    else:
        weights = target.before_lora if base == model else _differing(target, base, None, options)
        weights = weights | (load_file(shadow) if shadow else {})
    reference = Reference(target, weights)
    if next(reference.changes(), None) is None:
        raise InputError(f"{shadow or base} has the very weights of the model.", _REMEDY)
    return reference


def trained_on(shadow: str | None) -> set[str]:
    """The digests of its pictures. Only a shadow that `calibrate` trained tells them."""
    if not (shadow and shadow.endswith(".safetensors") and Path(shadow).is_file()):
        return set()
    with loading(f"the shadow {shadow}", _REMEDY), safe_open(shadow, "pt") as file:
        return set((file.metadata() or {}).get(TRAINED_ON, "").split())


def _differing(target: Target, model: str, lora: str | None, options: PipelineOptions) -> Weights:
    with loading(f"the reference {model}", _REMEDY):
        pipeline = read_pipeline(model, options)
        predicts = scheduler_of(pipeline, options).config.prediction_type
        if predicts != target.prediction:
            raise ValueError(f"it predicts {predicts}, and the model {target.prediction}")
        if lora:
            add_lora(pipeline, lora)
        ours, theirs = plain_parameters(target.pipeline), dict(merged_weights(pipeline))
        alike = {name for name in ours if name in theirs and ours[name].shape == theirs[name].shape}
        # A text encoder's table may have gained words, and then stays as it is.
        if any(name.startswith(DENOISER) for name in (ours.keys() | theirs.keys()) - alike):
            raise ValueError("its denoiser has other layers than the model's")
    given = {name: theirs[name].to(ours[name].dtype) for name in sorted(alike)}
    return {
        n: each.to(ours[n]) for n, each in given.items() if not torch.equal(each, ours[n].cpu())
    }
