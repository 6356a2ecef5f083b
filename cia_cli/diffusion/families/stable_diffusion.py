"""Stable Diffusion 1 and 2."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from cia_cli.diffusion.families.base import Conditioning, UNetFamily
from cia_cli.diffusion.options import PipelineOptions


class StableDiffusion(UNetFamily):
    name = "Stable Diffusion 1 or 2"
    pipelines = ("StableDiffusionPipeline",)
    guidance = 7.5
    words: ClassVar[Mapping[str, str]] = {"clip_l": "text_encoder"}
    reads = ("prediction", "clip_skip")
    marks = r"^stable_diffusion_v[12]|_attentions_\d_transformer_blocks|^lora_te_"

    def __init__(self, pipeline: Any, options: PipelineOptions) -> None:
        super().__init__(pipeline, options)
        # A clip skip of 2 reads the last layer but one. The final normalisation still follows.
        layers, skipped = pipeline.text_encoder.encoder.layers, (options.clip_skip or 1) - 1
        if skipped >= len(layers):
            raise ValueError(
                f"a clip skip of {skipped + 1} leaves none of its {len(layers)} layers"
            )
        del layers[len(layers) - skipped :]

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        states, _ = self.pipeline.encode_prompt(list(prompts), device, 1, False)
        return {"encoder_hidden_states": states}
