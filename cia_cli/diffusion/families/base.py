"""What `cia` needs to know of a family of text-to-image models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.schedules import Betas, Flow, Schedule
from cia_cli.diffusion.weights import denoiser_name

Conditioning = dict[str, Any]
"""Keyword arguments of the denoiser. Each tensor has one row for each prompt."""


class Family(ABC):
    """How one kind of diffusers `pipeline` is fed in training. The defaults suit a flow model.

    A subclass names its pipelines, and writes `encode_prompts` and `predict`. Latents are pictures
    x channels x side x side. No method turns gradients off, so an attack can take the loss's.
    The `options` are those of `--set model`, filled in from what the model's files state.

    `noisy` are latents with noise, `times` the scheduler's own for each row, and `text` is from
    `encode_prompts`. `denoiser` is the pipeline's, or a copy of it that is being trained.
    """

    name: ClassVar[str]
    """As a message calls it."""
    pipelines: ClassVar[tuple[str, ...]]
    """The names of its classes in diffusers."""
    is_flow: ClassVar[bool] = True
    """Whether it trains by flow matching. Otherwise its scheduler must have betas."""
    takes_text: ClassVar[bool] = True
    guidance: ClassVar[float] = 1
    """The scale of classifier-free guidance with which its pipeline generates; 1 is none."""
    words: ClassVar[Mapping[str, str]] = {}
    """The text encoders in which a token can be learnt, by their keys in an embedding's file."""
    reads: ClassVar[tuple[str, ...]] = ()
    """Which it honours of the options prediction, clip_skip, prompt_length, embedded_guidance."""
    marks: ClassVar[str] = "(?!)"
    """A pattern that only its LoRAs have, in their layers' names or their stated architecture."""
    original_names: ClassVar[Mapping[str, str]] = {}
    """A pattern for each of kohya's names that is not diffusers' own, and the layers that it stands
    for, with spaces between them."""
    operations: ClassVar[float] = 0.23
    """Of one step, for each weight of the denoiser and each place of a latent."""

    def __init__(self, pipeline: Any, options: PipelineOptions) -> None:
        self.pipeline, self.options = pipeline, options
        shipped = pipeline.scheduler
        self.schedule: Schedule = (
            Flow(shipped) if self.is_flow else Betas(shipped, options.prediction)
        )
        self.resolution = options.resolution or self.own_resolution()
        if self.is_flow and self.resolution % (patch := 2 * pipeline.vae_scale_factor):
            raise ValueError(f"model.resolution must be a multiple of {patch} for {self.name}")

    @property
    def denoiser(self) -> Any:
        return getattr(self.pipeline, denoiser_name(self.pipeline))

    @property
    def channels(self) -> int:
        """Of a latent."""
        return int(self.pipeline.vae.config.latent_channels)

    @property
    def recipe(self) -> object:
        """What decides its output beside the weights and the schedule, as JSON."""
        config = self.pipeline.vae.config
        scales = [config.get(key) for key in ("scaling_factor", "shift_factor", "latents_std")]
        return [self.name, *scales, self.options.prompt_length, self.options.embedded_guidance]

    def own_resolution(self) -> int:
        return int(self.pipeline.default_sample_size * self.pipeline.vae_scale_factor)

    def encode_pictures(self, pixels: Tensor) -> Tensor:
        """The latents of `pixels` from -1 to 1."""
        vae = self.pipeline.vae
        means: Tensor = vae.encode(pixels).latent_dist.mean
        return (means - float(vae.config.shift_factor or 0)) * float(vae.config.scaling_factor)

    def decode(self, latents: Tensor) -> Tensor:
        """The pixels of those `latents`, from -1 to 1."""
        vae = self.pipeline.vae
        unscaled = latents / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        return torch.as_tensor(vae.decode(unscaled).sample)

    @abstractmethod
    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> Conditioning:
        """The conditioning for those `prompts`, on the `device` where the text encoders are."""

    def unguided(self, empty: Conditioning) -> Conditioning:
        """What guidance steers away from, given the conditioning of the `empty` prompt."""
        return empty

    @abstractmethod
    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, text: Conditioning) -> Tensor:
        """Calls the `denoiser` on `noisy` latents at the scheduler's `times`, under that `text`."""

    def output(
        self, noisy: Tensor, times: Tensor, text: Conditioning, denoiser: Any = None
    ) -> Tensor:
        """`predict` in float32, by the pipeline's own denoiser unless another is given."""
        denoiser = self.denoiser if denoiser is None else denoiser
        # A flow model's blocks work in float32, however their weights are stored.
        dtype = torch.float32 if self.is_flow else next(denoiser.parameters()).dtype
        text = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, text)
        return self.predict(denoiser, noisy.to(dtype), times, text).float()

    def losses(
        self,
        latents: Tensor,
        noise: Tensor,
        times: Tensor,
        text: Conditioning,
        denoiser: Any = None,
    ) -> Tensor:
        """The training loss of each of the `latents`, under that `noise`."""
        output = self.output(self.schedule.add_noise(latents, noise, times), times, text, denoiser)
        return (output - self.schedule.wanted(latents, noise, times)).square().flatten(1).mean(1)


class UNetFamily(Family):
    """The families that came before flow matching."""

    is_flow = False
    reads: ClassVar[tuple[str, ...]] = ("prediction",)

    def __init__(self, pipeline: Any, options: PipelineOptions) -> None:
        super().__init__(pipeline, options)
        if {self.denoiser.config.in_channels, self.denoiser.config.out_channels} != {self.channels}:
            raise ValueError(f"its denoiser does not take and give {self.channels} channels")

    @property
    def recipe(self) -> object:
        return self.pipeline.vae.config.scaling_factor if self.takes_text else 1

    def own_resolution(self) -> int:
        if not isinstance(side := self.denoiser.config.sample_size, int):
            raise ValueError(
                f"it gives its size as {side}, so name one side with --set model.resolution=PIXELS"
            )
        return side * int(getattr(self.pipeline, "vae_scale_factor", 1))

    def predict(self, denoiser: Any, noisy: Tensor, times: Tensor, text: Conditioning) -> Tensor:
        return torch.as_tensor(denoiser(noisy, times, **text).sample)
