"""Loads a target by hub id, folder or single file. Only safetensors files are read."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import diffusers
import torch
import transformers

from cia_cli.base.errors import InputError
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.families import family_of
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.hub import complete_model, loading, require_safetensors
from cia_cli.diffusion.lora import Lora
from cia_cli.diffusion.options import PipelineOptions, Prediction, read_hints
from cia_cli.diffusion.placing import place
from cia_cli.diffusion.single_file import pipeline_name, read_single_file
from cia_cli.diffusion.stated import Stated, stated_by
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.weights import DENOISERS, TEXT_ENCODER, lora_layers
from cia_cli.diffusion.words import add_words

_FEWEST_TOKENS = 16
_REMEDY = (
    "Give --model a hub id that this machine can download, a diffusers folder with safetensors "
    "weights, or a .safetensors checkpoint. A hub model that has only fp16 files needs "
    "--set model.variant=fp16. `cia t2i testbed` trains a small model to try."
)
_DEFAULTS = "_use_default_values"
_OF_SOME_FAMILIES = ("prediction", "clip_skip", "prompt_length", "embedded_guidance")
_SET_PREDICTION = "Say which is right: --set model.prediction=epsilon or v_prediction."


@dataclass(frozen=True)
class Model:
    """On the CPU, with all its weights and its LoRA."""

    family: Family
    lora: Lora | None


def load_target(model: str, lora: str | None, options: PipelineOptions, runtime: Runtime) -> Target:
    with loading(f"the model {model}", _REMEDY):
        read = read_model(model, lora, options)
        place(family := read.family, runtime)
    guidance = options.guidance or read_hints(model).guidance or family.guidance
    adapted = any(not name.startswith(DENOISERS) for name in lora_layers(family.pipeline))
    # Only a flow model's text encoders are large enough to be worth reading twice.
    frees = family.is_flow and not adapted and not (read.lora and read.lora.words)
    again = partial(_text_encoders, model, options) if frees else None
    if read.lora is None:
        return Target(family, runtime, guidance, read_encoders=again)
    return Target(family, runtime, guidance, read.lora.replaced, read.lora.stated, again)


def family_named(model: str) -> type[Family]:
    """No weights are read."""
    if (path := Path(model)).is_file():
        require_safetensors(path)
        return family_of(pipeline_name(path))
    return family_of(str(index_of(model).get("_class_name")))


def index_of(model: str) -> dict[str, Any]:
    path = Path(model)
    if not path.exists() and (path.suffix == ".safetensors" or model.count("/") != 1):
        raise FileNotFoundError("there is no such file or folder, and it is not a hub id")
    return dict(diffusers.DiffusionPipeline.load_config(model))


def read_model(model: str, lora_name: str | None, options: PipelineOptions) -> Model:
    kind, path = family_named(model), Path(model)
    lora = None if lora_name is None else Lora(lora_name, kind)
    own, of_lora = (
        stated_by(path) if path.is_file() else Stated(),
        lora.stated if lora else Stated(),
    )
    chosen = _filled_in(options, kind, own, of_lora, read_hints(model).prompt_length)
    parts = {"vae": _autoencoder(options.vae)} if options.vae else {}
    if path.is_file():
        pipeline = read_single_file(path, chosen, own, parts)
    else:
        pipeline = _read_folder(model, chosen, parts)
    _require_whole(pipeline)
    if lora:
        with lora.loading():
            lora.add_to(pipeline)
            add_words(pipeline, kind, lora.words)
    if not kind.is_flow:
        betas = {**own.betas, **of_lora.betas}
        # A scheduler that is made from this one's config drops the keys that it lists as defaults.
        defaults = [k for k in pipeline.scheduler.config.get(_DEFAULTS, ()) if k not in betas]
        pipeline.scheduler.register_to_config(**betas, **{_DEFAULTS: defaults})
    family = kind(pipeline, chosen)
    predicts = family.schedule.prediction
    # Trainers write epsilon on a flow model's LoRA too.
    if not (options.prediction or kind.is_flow) and of_lora.prediction not in (None, predicts):
        raise InputError(
            f"The LoRA was trained to predict {of_lora.prediction}, and {model} has {predicts}.",
            _SET_PREDICTION,
        )
    return Model(family, lora)


def _filled_in(
    options: PipelineOptions, kind: type[Family], own: Stated, lora: Stated, length: int | None
) -> PipelineOptions:
    """What the user set comes first, and then what the LoRA and the model state."""
    for name in _OF_SOME_FAMILIES:
        if getattr(options, name) is not None and name not in kind.reads:
            raise InputError(f"model.{name} means nothing for {kind.name}.", "Leave it out.")
    # A model's config says epsilon by default, so a LoRA that says otherwise is believed.
    says = own.prediction if lora.prediction in (None, "epsilon") else lora.prediction
    possible = ("epsilon",) if kind.is_flow else get_args(Prediction)
    is_possible = says is None or says in possible or (kind.is_flow and "flow" in says)
    if not (is_possible or options.prediction):
        raise InputError(
            f"The files say that the denoiser predicts {says}, which {kind.name} does not.",
            "Check that they belong together." if kind.is_flow else _SET_PREDICTION,
        )
    stated = {
        "prediction": says,
        "clip_skip": lora.clip_skip or own.clip_skip,
        "embedded_guidance": lora.embedded_guidance,
        "prompt_length": length,
    }
    return options.model_copy(update={n: getattr(options, n) or stated[n] for n in kind.reads})


def _read_folder(model: str, options: PipelineOptions, parts: dict[str, Any]) -> Any:
    if options.ema:
        raise InputError("model.ema is for a checkpoint that is one file.", "Leave it out.")
    index = index_of(model)
    if index.get("text_encoder", [True])[0] is None:
        raise ValueError("it lacks its first text encoder, as a refiner does")
    dtypes = {"vae": torch.float32, "default": getattr(torch, options.precision)}
    absent = {name: None for name, kind in index.items() if kind == [None, None]}
    return getattr(diffusers, index["_class_name"]).from_pretrained(
        model,
        use_safetensors=True,
        variant=options.variant or _only_variant(Path(model)),
        dtype=dtypes,
        **absent | parts | _text_encoders(model, options),
    )


def _text_encoders(model: str, options: PipelineOptions) -> dict[str, Any]:
    variant, index = options.variant or _only_variant(Path(model)), index_of(model)
    kinds = {name: index[name][1] for name in filter(TEXT_ENCODER.fullmatch, index)}
    read = partial(complete_model, name=model, dtype=options.precision, variant=variant)
    with loading(f"the model {model}", _REMEDY):
        return {
            n: read(getattr(transformers, kind), subfolder=n) for n, kind in kinds.items() if kind
        }


def _require_whole(pipeline: Any) -> None:
    for name, part in pipeline.components.items():
        # Without its files a tokenizer still loads, and reads every caption as the same.
        if name.startswith("tokenizer") and part is not None and len(part) < _FEWEST_TOKENS:
            raise ValueError(f"its {name} has no vocabulary")
        if isinstance(part, torch.nn.Module) and any(each.is_meta for each in part.parameters()):
            raise ValueError(f"its {name} lacks some of the weights")


def _only_variant(folder: Path) -> str | None:
    """A download of `--variant fp16` has no other weights."""
    files = (file for name in DENOISERS for file in (folder / name).glob("*.safetensors"))
    variants = {file.stem.partition(".")[2].partition("-")[0] for file in files}
    return (variants.pop() or None) if len(variants) == 1 else None


def _autoencoder(name: str) -> Any:
    if Path(name).is_file():
        require_safetensors(Path(name))
        return diffusers.AutoencoderKL.from_single_file(name)
    return diffusers.AutoencoderKL.from_pretrained(name, use_safetensors=True)
