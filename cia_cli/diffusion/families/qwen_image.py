"""Qwen-Image. A language model reads its prompts, and diffusers loads no learnt token into that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cia_cli.diffusion.families.base import Conditioning, Family
from cia_cli.diffusion.families.patches import packed, unpacked

# As in diffusers' training scripts.
_PROMPT_LENGTH = 512


class QwenImage(Family):
    name = "Qwen-Image"
    pipelines = ("QwenImagePipeline",)
    reads = ("prompt_length",)
    marks = r"^qwen_image|_(img|txt)_(mlp_net|mod_1)"

    @property
    def channels(self) -> int:
        return int(self.pipeline.vae.config.z_dim)

    def encode_pictures(self, pixels: Tensor) -> Tensor:
        # The autoencoder is for films, and a picture is one frame.
        means: Tensor = self.pipeline.vae.encode(pixels[:, :, None]).latent_dist.mean[:, :, 0]
        centre, spread = self._of_channels(means)
        return (means - centre) / spread

    def decode(self, latents: Tensor) -> Tensor:
        centre, spread = self._of_channels(latents)
        frames = self.pipeline.vae.decode((latents * spread + centre)[:, :, None]).sample
        return torch.as_tensor(frames[:, :, 0])

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        length = self.options.prompt_length or _PROMPT_LENGTH
        states, mask = self.pipeline.encode_prompt(
            list(prompts), device, max_sequence_length=length
        )
        mask = states.new_ones(states.shape[:2]) if mask is None else mask
        return {"encoder_hidden_states": states, "encoder_hidden_states_mask": mask.bool()}

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, text: Conditioning) -> Tensor:
        shapes = [(1, noisy.shape[2] // 2, noisy.shape[3] // 2)] * len(noisy)
        patches = denoiser(packed(noisy), timestep=times / 1000, img_shapes=shapes, **text).sample
        return unpacked(patches, noisy)

    def _of_channels(self, like: Tensor) -> tuple[Tensor, ...]:
        config = self.pipeline.vae.config
        both = like.new_tensor([config.latents_mean, config.latents_std])
        return both[:, :, None, None].unbind()
