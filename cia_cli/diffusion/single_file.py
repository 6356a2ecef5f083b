"""Reads a Stable Diffusion checkpoint that is one safetensors file."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import safe_open

from cia_cli.base.errors import InputError
from cia_cli.diffusion.options import PipelineOptions

_DECLARED = {"v": "v_prediction", "epsilon": "epsilon"}


def require_safetensors(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise InputError(
            f"{path} is not a .safetensors file, and other checkpoints can run code when read.",
            "Convert it to safetensors, or fetch that form of it.",
        )


def load_single_file(path: Path, options: PipelineOptions) -> Any:
    require_safetensors(path)
    with safe_open(path, "pt") as file:
        keys, metadata = set(file.keys()), file.metadata() or {}

    def holds(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in keys)

    is_xl = holds("conditioner.")
    if not (holds("model.diffusion_model.") and (is_xl or holds("cond_stage_model."))):
        raise InputError(
            f"{path} is not a whole Stable Diffusion checkpoint.",
            "If it is a LoRA, give it with --lora, and its base model with --model.",
        )
    # diffusers reads neither of the two marks that trainers leave on a v-prediction file.
    declared = "v" if "v_pred" in keys else metadata.get("modelspec.prediction_type", "")
    prediction = options.prediction or _DECLARED.get(declared)
    if prediction is None and options.config is None and holds("cond_stage_model.model."):
        raise InputError(
            f"{path} is Stable Diffusion 2.x, and does not say what its denoiser predicts.",
            "Add --set model.prediction=v_prediction for a 768-pixel model, or "
            "--set model.prediction=epsilon --set model.resolution=512 for a base model.",
        )
    kind = diffusers.StableDiffusionXLPipeline if is_xl else diffusers.StableDiffusionPipeline
    pipeline = kind.from_single_file(str(path), config=options.config, dtype=torch.float32)
    marks: dict[str, object] = {"prediction_type": prediction} if prediction else {}
    if "ztsnr" in keys:
        marks["rescale_betas_zero_snr"] = True
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, **marks)
    return pipeline
