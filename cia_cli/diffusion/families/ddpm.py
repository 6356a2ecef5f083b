"""An unconditional DDPM, which works on the pixels themselves."""

from collections.abc import Sequence

import torch

from cia_cli.diffusion.families.base import Conditioning, UNetFamily


class Ddpm(UNetFamily):
    name = "DDPM"
    pipelines = ("DDPMPipeline", "DDIMPipeline")
    takes_text = False

    @property
    def channels(self) -> int:
        return 3

    def encode_pictures(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return latents

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        return {}
