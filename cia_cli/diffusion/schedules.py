"""How a model's training mixes a picture with noise, and what its denoiser must then give.

Attacks name a level of noise by a timestep `t`, and mix so that the variance stays the same.
`times` are what the denoiser itself is told, one for each row.
"""

from abc import ABC, abstractmethod
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

NO_BETAS = "its {}, and the attacks need one with betas, as DDPM's has, or a flow model"
# The schedule by its recipe: the last digits of its computed values depend on the processor.
_BETAS = (
    *("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "trained_betas"),
    *("rescale_betas_zero_snr", "set_alpha_to_one", "prediction_type"),
)
_SHIFTS = (
    *("num_train_timesteps", "shift", "use_dynamic_shifting", "base_shift", "max_shift"),
    *("base_image_seq_len", "max_image_seq_len", "shift_terminal"),
)
_STABLE_DIFFUSION = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


class Schedule(ABC):
    scheduler: Any
    prediction: str
    alpha_bars: Tensor
    """For each timestep, the share of the variance that is still signal."""
    recipe: list[Any]
    """All that decides it."""

    @abstractmethod
    def as_given(self, noisy: Tensor, t: int) -> tuple[Tensor, Tensor]:
        """An attack's mixture on the scale that the denoiser knows, and its times."""

    @abstractmethod
    def times(self, t: int, like: Tensor) -> Tensor: ...

    @abstractmethod
    def drawn_times(self, like: Tensor) -> Tensor:
        """At random, as a training draws them."""

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor: ...

    @abstractmethod
    def wanted(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor: ...

    @abstractmethod
    def as_noise(self, output: Tensor, noisy: Tensor, t: int) -> Tensor:
        """The noise that the denoiser's `output` implies in an attack's mixture."""

    @abstractmethod
    def sampler(self, steps: int, like: Tensor) -> Any:
        """A scheduler that is ready to generate such latents."""

    def shares(self, t: int) -> tuple[float, float]:
        """The factors of the picture and of the noise in an attack's mixture."""
        alpha_bar = self.alpha_bars[t]
        return float(alpha_bar.sqrt()), float((1 - alpha_bar).sqrt())


class Betas(Schedule):
    """DDIM on the model's own noise schedule, whichever sampler the model ships with."""

    def __init__(self, shipped: Any, prediction: str | None) -> None:
        require_betas(shipped)
        self.prediction = prediction or shipped.config.get("prediction_type", "epsilon")
        self.scheduler = diffusers.DDIMScheduler.from_config(
            shipped.config,
            prediction_type=self.prediction,
            clip_sample=False,
            timestep_spacing="trailing",
        )
        self.alpha_bars = self.scheduler.alphas_cumprod
        self.recipe = [self.scheduler.config[key] for key in _BETAS]

    def as_given(self, noisy: Tensor, t: int) -> tuple[Tensor, Tensor]:
        return noisy, self.times(t, noisy)

    def times(self, t: int, like: Tensor) -> Tensor:
        return torch.full((len(like),), t, device=like.device)

    def drawn_times(self, like: Tensor) -> Tensor:
        return torch.randint(len(self.alpha_bars), (len(like),), device=like.device)

    def add_noise(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        return torch.as_tensor(self.scheduler.add_noise(latents, noise, times))

    def wanted(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        if self.prediction == "v_prediction":
            return torch.as_tensor(self.scheduler.get_velocity(latents, noise, times))
        return latents if self.prediction == "sample" else noise.expand_as(latents)

    def as_noise(self, output: Tensor, noisy: Tensor, t: int) -> Tensor:
        signal, spread = self.shares(t)
        if self.prediction == "v_prediction":
            return signal * output + spread * noisy
        return (noisy - signal * output) / spread if self.prediction == "sample" else output

    def sampler(self, steps: int, like: Tensor) -> Any:
        self.scheduler.set_timesteps(steps)
        return self.scheduler


class Flow(Schedule):
    """Flow matching: the denoiser sees (1 - s) picture + s noise, and gives noise - picture.

    A timestep stands for the ratio of noise to picture that it has in Stable Diffusion, so that an
    attack's options mean the same for every family.
    """

    prediction = "flow"

    def __init__(self, shipped: Any) -> None:
        self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(shipped.config)
        self.alpha_bars = diffusers.DDPMScheduler(**_STABLE_DIFFUSION).alphas_cumprod
        self.recipe = [self.scheduler.config[key] for key in _SHIFTS]
        self._last = int(self.scheduler.config.num_train_timesteps)

    def as_given(self, noisy: Tensor, t: int) -> tuple[Tensor, Tensor]:
        return noisy / sum(self.shares(t)), self.times(t, noisy)

    def times(self, t: int, like: Tensor) -> Tensor:
        signal, spread = self.shares(t)
        return torch.full((len(like),), self._last * spread / (signal + spread), device=like.device)

    def drawn_times(self, like: Tensor) -> Tensor:
        # Logit-normal, which favours the middle of the schedule.
        places = torch.randn(len(like)).sigmoid() * (self._last - 1)
        return torch.as_tensor(self.scheduler.timesteps[places.long()]).to(like.device)

    def add_noise(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        share = times[:, None, None, None] / self._last
        return (1 - share) * latents + share * noise

    def wanted(self, latents: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        return noise - latents

    def as_noise(self, output: Tensor, noisy: Tensor, t: int) -> Tensor:
        signal, spread = self.shares(t)
        return (noisy + signal * output) / (signal + spread)

    def sampler(self, steps: int, like: Tensor) -> Any:
        config, patches = self.scheduler.config, like[0, 0].numel() // 4
        # A larger picture takes more of its steps under heavy noise.
        reach = config.max_image_seq_len - config.base_image_seq_len
        slope = (config.max_shift - config.base_shift) / reach
        shift = config.base_shift + slope * (patches - config.base_image_seq_len)
        sampler = type(self.scheduler).from_config(config)
        sampler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)
        return sampler


def require_betas(scheduler: Any) -> None:
    """A config may keep the betas of the scheduler that it was copied from, so ask the class."""
    if not hasattr(scheduler, "betas") or scheduler.config.get("use_flow_sigmas"):
        raise ValueError(NO_BETAS.format(f"scheduler is {type(scheduler).__name__}"))
