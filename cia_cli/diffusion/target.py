"""The model under audit, behind one interface for Stable Diffusion and unconditional DDPMs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_seed, digest
from cia_cli.base.runtime import Runtime
from cia_cli.core.weights import Weights
from cia_cli.diffusion.batching import PictureBatcher, on_device
from cia_cli.diffusion.prompts import Conditioning, Prompter
from cia_cli.diffusion.weights import is_lora, weights_digest

_SMALL_SIDE, _BATCH = 32, 128
# The schedule by its recipe: the last digits of its computed values depend on the processor.
_SCHEDULE = (
    *("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "trained_betas"),
    *("rescale_betas_zero_snr", "set_alpha_to_one", "prediction_type"),
)


@dataclass(eq=False, repr=False)
class Target:
    """A text-to-image model under attack. Tensors live on the runtime's device.

    `pixels` are pictures x 3 x side x side, from 0 to 1. `latents` are what `encode` makes of them,
    and `noisy` are latents with `noise` added for the timestep `t`. `output` is the denoiser's own.

    Args:
        pipeline: The diffusers pipeline.
        scheduler: A DDIM scheduler with the model's noise schedule.
        runtime: The device and the batch size.
        resolution: The pictures' side.
        guidance: The scale of classifier-free guidance in generation; 1 is none.
        before_lora: The model's own weights that its LoRA changed, as they were.
    """

    pipeline: Any
    scheduler: Any
    runtime: Runtime
    resolution: int
    guidance: float
    before_lora: Weights = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.takes_text = hasattr(self.pipeline, "text_encoder")
        # A processor gains nothing by several large pictures at once.
        side = _SMALL_SIDE if self.runtime.accelerated else max(self.resolution, _SMALL_SIDE)
        most = max(1, (self.runtime.batch_size or _BATCH) * _SMALL_SIDE**2 // side**2)
        self.batcher = PictureBatcher(most, self.resolution, self.runtime)
        self._alpha_bars: torch.Tensor = self.scheduler.alphas_cumprod.to(self.runtime.device)
        self.timesteps = len(self._alpha_bars)
        self.prediction: str = self.scheduler.config.prediction_type

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.pipeline, self.resolution, self.runtime.device)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the model's output, whatever file it came from."""
        parts = [self.resolution, self.guidance, *(self.scheduler.config[key] for key in _SCHEDULE)]
        for name, part in sorted(self.pipeline.components.items()):
            if name.startswith("tokenizer"):
                parts.append(part.get_vocab())
            elif name.startswith(("unet", "vae", "text_encoder")):
                lora_scales = [list(m.scaling.values()) for m in part.modules() if is_lora(m)]
                parts += [weights_digest(part), sorted(lora_scales)]
        return digest(*parts, self.pipeline.vae.config.scaling_factor if self.takes_text else 1)

    def alpha_bar(self, t: int) -> torch.Tensor:
        """The share of the variance that is still signal at time `t`."""
        if t >= self.timesteps:
            raise InputError(
                f"The attack asks for timestep {t}, and the model has only {self.timesteps}.",
                "Lower the attack's timestep with --set.",
            )
        return self._alpha_bars[t]

    def noise(self, count: int, seed: int, purpose: str) -> torch.Tensor:
        """`count` noises for that `seed` and `purpose`, the same for every picture and device."""
        side = self.resolution // getattr(self.pipeline, "vae_scale_factor", 1)
        shape = (count, self.pipeline.unet.config.in_channels, side, side)
        generator = torch.Generator().manual_seed(derive_seed(seed, purpose))
        return torch.randn(shape, generator=generator).to(self.runtime.device)

    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, t: int) -> torch.Tensor:
        return self.alpha_bar(t).sqrt() * latents + (1 - self.alpha_bar(t)).sqrt() * noise

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """What the denoiser works on: the autoencoder's mean, or the pixels from -1 to 1."""
        centred = 2 * pixels - 1
        if not self.takes_text:
            return centred
        vae = self.pipeline.vae
        means = self._by_vae("encoding", lambda rows: vae.encode(rows).latent_dist.mean, centred)
        return means * float(vae.config.scaling_factor)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self.pipeline.vae
        scaled = latents / vae.config.scaling_factor
        centred = self._by_vae("decoding", lambda rows: vae.decode(rows).sample, scaled)
        return (centred / 2 + 0.5).clamp(0, 1)

    def conditioning(self, captions: Sequence[str]) -> Conditioning:
        """What `denoise` takes for those `captions`. An unconditional model ignores them."""
        return self.prompter.texts(captions) if self.takes_text else {}

    def predict_noise(self, noisy: torch.Tensor, t: int, captions: Sequence[str]) -> torch.Tensor:
        """The noise that the model sees in each row under its `captions`, with no guidance."""

        def predict(rows: slice) -> torch.Tensor:
            conditioning = self.conditioning(captions[rows])
            return self.as_noise(self.denoise(noisy[rows], t, conditioning), noisy[rows], t)

        return self.batcher.map("denoising", len(noisy), predict)

    def denoise(self, noisy: torch.Tensor, t: int, conditioning: Conditioning) -> torch.Tensor:
        """The denoiser's noise, velocity or clean sample. `conditioning` is from `prompter`."""
        denoiser = self.pipeline.unet
        output: torch.Tensor = denoiser(noisy.to(denoiser.conv_in.weight), t, **conditioning).sample
        return output.float()

    def wanted(self, latents: torch.Tensor, noise: torch.Tensor, t: int) -> torch.Tensor:
        """The output that the denoiser was trained to give."""
        if self.prediction == "v_prediction":
            return self.add_noise(noise, -latents, t)
        return latents if self.prediction == "sample" else noise.expand_as(latents)

    def as_noise(self, output: torch.Tensor, noisy: torch.Tensor, t: int) -> torch.Tensor:
        signal, spread = self.alpha_bar(t).sqrt(), (1 - self.alpha_bar(t)).sqrt()
        if self.prediction == "v_prediction":
            return signal * output + spread * noisy
        return (noisy - signal * output) / spread if self.prediction == "sample" else output

    def half_precision(self) -> AbstractContextManager[object]:
        """For sampling and inversion. Not for XL's autoencoder, nor for small differences."""
        dtype = self.runtime.half_dtype
        return torch.autocast(self.runtime.device.type, dtype, enabled=dtype != torch.float32)

    def screened(self, pixels: torch.Tensor) -> torch.Tensor:
        """Generations fit to show: black where the model's safety checker, if any, objects."""
        if getattr(self.pipeline, "safety_checker", None) is None:
            return pixels
        device = self.runtime.device
        with on_device(device, self.pipeline.safety_checker):
            _, objections = self.pipeline.run_safety_checker(2 * pixels - 1, device, torch.float32)
        return pixels * ~torch.tensor(objections, device=pixels.device)[:, None, None, None]

    def _by_vae(self, work: str, compute: Callable[..., Any], given: torch.Tensor) -> torch.Tensor:
        with on_device(self.runtime.device, self.pipeline.vae):
            return self.batcher.map(work, len(given), lambda rows: compute(given[rows]))
