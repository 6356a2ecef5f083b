"""FLUX.1."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from cia_cli.diffusion.families.base import Conditioning, Family
from cia_cli.diffusion.families.patches import packed, unpacked

# As in diffusers' training scripts.
_PROMPT_LENGTH, _EMBEDDED_GUIDANCE = 512, 3.5
_PICTURE, _TEXT = r"double_blocks_(\d+)_img", r"double_blocks_(\d+)_txt"
_DOUBLE, _SINGLE = r"transformer_blocks.\1", r"single_transformer_blocks.\1"
_EMBEDDERS = {"time": "timestep", "vector": "text", "guidance": "guidance"}


class Flux(Family):
    name = "FLUX"
    pipelines = ("FluxPipeline",)
    words: ClassVar[Mapping[str, str]] = {"clip_l": "text_encoder", "t5": "text_encoder_2"}
    reads = ("prompt_length", "embedded_guidance")
    marks = r"^flux_1|double_blocks_\d|single_(transformer_)?blocks_\d"
    operations = 0.38
    original_names: ClassVar[Mapping[str, str]] = {
        f"{_PICTURE}_attn_qkv": " ".join(f"{_DOUBLE}.attn.to_{each}" for each in "qkv"),
        f"{_PICTURE}_attn_proj": f"{_DOUBLE}.attn.to_out.0",
        f"{_PICTURE}_mlp_0": f"{_DOUBLE}.ff.net.0.proj",
        f"{_PICTURE}_mlp_2": f"{_DOUBLE}.ff.net.2",
        f"{_PICTURE}_mod_lin": f"{_DOUBLE}.norm1.linear",
        f"{_TEXT}_attn_qkv": " ".join(f"{_DOUBLE}.attn.add_{each}_proj" for each in "qkv"),
        f"{_TEXT}_attn_proj": f"{_DOUBLE}.attn.to_add_out",
        f"{_TEXT}_mlp_0": f"{_DOUBLE}.ff_context.net.0.proj",
        f"{_TEXT}_mlp_2": f"{_DOUBLE}.ff_context.net.2",
        f"{_TEXT}_mod_lin": f"{_DOUBLE}.norm1_context.linear",
        r"single_blocks_(\d+)_linear1": " ".join(
            f"{_SINGLE}.{each}" for each in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
        ),
        r"single_blocks_(\d+)_linear2": f"{_SINGLE}.proj_out",
        r"single_blocks_(\d+)_modulation_lin": f"{_SINGLE}.norm.linear",
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer_adaLN_modulation_1": "norm_out.linear",
        "final_layer_linear": "proj_out",
        **{
            f"{theirs}_in_{end}_layer": f"time_text_embed.{ours}_embedder.linear_{number}"
            for theirs, ours in _EMBEDDERS.items()
            for number, end in enumerate(("in", "out"), start=1)
        },
    }

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        length = self.options.prompt_length or _PROMPT_LENGTH
        states, pooled, _ = self.pipeline.encode_prompt(
            list(prompts), device=device, max_sequence_length=length
        )
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, text: Conditioning) -> Tensor:
        rows, columns = (torch.arange(side // 2).to(noisy) for side in noisy.shape[2:])
        guidance = torch.full_like(times, self.options.embedded_guidance or _EMBEDDED_GUIDANCE)
        patches = denoiser(
            packed(noisy),
            timestep=times / 1000,
            guidance=guidance if denoiser.config.guidance_embeds else None,
            img_ids=torch.cartesian_prod(noisy.new_zeros(1), rows, columns),
            txt_ids=noisy.new_zeros(text["encoder_hidden_states"].shape[1], 3),
            **text,
        ).sample
        return unpacked(patches, noisy)
