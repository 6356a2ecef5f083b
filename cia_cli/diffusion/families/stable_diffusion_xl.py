"""Stable Diffusion XL. It always reads its encoders' last layer but one, so it has no clip skip."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from cia_cli.diffusion.families.base import Conditioning, UNetFamily


class StableDiffusionXL(UNetFamily):
    name = "Stable Diffusion XL"
    pipelines = ("StableDiffusionXLPipeline",)
    guidance = 5.0
    words: ClassVar[Mapping[str, str]] = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}
    marks = r"^stable_diffusion_xl|_input_blocks_\d|_attentions_\d_transformer_blocks_[1-9]"

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        states, _, pooled, _ = self.pipeline.encode_prompt(
            list(prompts), device=device, do_classifier_free_guidance=False
        )
        side = self.resolution
        uncropped = states.new_tensor([side, side, 0, 0, side, side]).expand(len(states), -1)
        added = {"text_embeds": pooled, "time_ids": uncropped}
        return {"encoder_hidden_states": states, "added_cond_kwargs": added}

    def unguided(self, empty: Conditioning) -> Conditioning:
        if not self.pipeline.config.force_zeros_for_empty_prompt:
            return empty
        states, added = empty["encoder_hidden_states"], empty["added_cond_kwargs"]
        added = added | {"text_embeds": torch.zeros_like(added["text_embeds"])}
        return {"encoder_hidden_states": torch.zeros_like(states), "added_cond_kwargs": added}
