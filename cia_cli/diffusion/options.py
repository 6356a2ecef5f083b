"""How a model is named and read."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from cia_cli.base.errors import InputError
from cia_cli.base.settings import Options, added

HINTS = "cia.json"

EmbedderName = Literal["clip", "dinov2", "pixels"]
Prediction = Literal["epsilon", "v_prediction", "sample"]


class PipelineOptions(Options):
    """`--set model.KEY=VALUE`. What is left unset is read from the model."""

    prediction: Prediction | None = Field(None, description="what the denoiser outputs")
    resolution: int | None = Field(None, ge=8, le=2048, multiple_of=8, description="in pixels")
    guidance: float | None = Field(None, ge=1, description="the guidance scale; 1 is none")
    variant: str | None = Field(None, description="the weights' variant, such as fp16")
    config: str | None = Field(None, description="for a single file: a pipeline of its layout")
    vae: str | None = Field(None, description="an autoencoder in place of the model's")
    precision: Literal["float32", "float16", "bfloat16"] = Field(
        "float32", description="of the denoiser's and the text encoders' weights"
    )
    offload: bool = Field(False, description="keeps the parts that are idle off the GPU")
    checkpointing: bool = Field(
        False, description="saves memory in inversion, for a third more time"
    )
    clip_skip: int | None = added(None, ge=1, description="2 reads CLIP's last layer but one")
    ema: bool | None = added(None, description="for a single file: read its averaged weights")
    prompt_length: int | None = added(None, ge=1, le=1024, description="in tokens, beyond CLIP's")
    embedded_guidance: float | None = added(None, gt=0, description="FLUX's input in training")


class Hints(Options):
    """What a model's folder says, in `HINTS`, about how to audit it."""

    format: Literal[1] = 1
    embedder: EmbedderName = "clip"
    guidance: float | None = Field(None, ge=1)
    prompt_length: int | None = added(None, ge=1)


def read_hints(model: str) -> Hints:
    path = Path(model) / HINTS
    try:
        return Hints.model_validate_json(path.read_bytes()) if path.is_file() else Hints()
    except ValidationError as error:
        cause = f"Cannot read {path}: {error.errors()[0]['msg']}."
        raise InputError(cause, "Mend the file, or delete it.") from error
