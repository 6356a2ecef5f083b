"""Stable Diffusion 3 and 3.5."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from cia_cli.diffusion.families.base import Conditioning, Family

# As in diffusers' training scripts.
_PROMPT_LENGTH = 77
_PICTURE, _TEXT = r"joint_blocks_(\d+)_x_block", r"joint_blocks_(\d+)_context_block"
_BLOCK = r"transformer_blocks.\1"


class StableDiffusion3(Family):
    name = "Stable Diffusion 3"
    pipelines = ("StableDiffusion3Pipeline",)
    guidance = 7.0
    words: ClassVar[Mapping[str, str]] = {
        "clip_l": "text_encoder",
        "clip_g": "text_encoder_2",
        "t5": "text_encoder_3",
    }
    reads = ("prompt_length",)
    marks = r"^stable_diffusion_v?3|joint_blocks_\d"
    original_names: ClassVar[Mapping[str, str]] = {
        rf"{_PICTURE}_(attn2?)_qkv": " ".join(rf"{_BLOCK}.\2.to_{each}" for each in "qkv"),
        rf"{_PICTURE}_(attn2?)_proj": rf"{_BLOCK}.\2.to_out.0",
        f"{_PICTURE}_mlp_fc1": f"{_BLOCK}.ff.net.0.proj",
        f"{_PICTURE}_mlp_fc2": f"{_BLOCK}.ff.net.2",
        f"{_PICTURE}_adaLN_modulation_1": f"{_BLOCK}.norm1.linear",
        f"{_TEXT}_attn_qkv": " ".join(f"{_BLOCK}.attn.add_{each}_proj" for each in "qkv"),
        f"{_TEXT}_attn_proj": f"{_BLOCK}.attn.to_add_out",
        f"{_TEXT}_mlp_fc1": f"{_BLOCK}.ff_context.net.0.proj",
        f"{_TEXT}_mlp_fc2": f"{_BLOCK}.ff_context.net.2",
        f"{_TEXT}_adaLN_modulation_1": f"{_BLOCK}.norm1_context.linear",
        "final_layer_adaLN_modulation_1": "norm_out.linear",
        "final_layer_linear": "proj_out",
    }

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        states, _, pooled, _ = self.pipeline.encode_prompt(
            *(list(prompts), None, None, device),
            do_classifier_free_guidance=False,
            max_sequence_length=self.options.prompt_length or _PROMPT_LENGTH,
        )
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, text: Conditioning) -> Tensor:
        return torch.as_tensor(denoiser(noisy, timestep=times, **text).sample)
