"""DP-SGD at each client (Abadi et al., arXiv 1607.00133).

Batches are Poisson samples, as the accountant assumes. Each client gets the noise that spends the
budget over all the rounds that it takes part in. Clients' sizes are taken to be public.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cia_cli.plugin import (
    Guarantee,
    Handover,
    Learner,
    Outline,
    Records,
    Safeguard,
    Workload,
    losses_and_norms,
)

from . import DpSgdOptions
from .accounting import noise_by_renyi, noise_for, spent
from .dp_recipe import suited
from .for_opacus import for_opacus


@dataclass
class DpSgd(Safeguard):
    options: DpSgdOptions
    calibrate: Callable[[float, float, int, float], float] = noise_for
    at_once: int | None = 128
    """The most records in a pass. A tensor without a rule takes time by the square of that."""

    def adapt(self, outline: Outline, is_free: Callable[[str], bool]) -> Mapping[str, Any]:
        return suited(self.options, outline, is_free, self.noise)

    def as_of(self, version: str) -> Safeguard | None:
        return DpSgd(self.options, noise_by_renyi, None) if version == "1" else None

    def handover(self, outline: Outline) -> Handover:
        return for_opacus(self.options, outline, self.noise)

    def noise(self, workload: Workload) -> float:
        """The multiplier for a client with that workload."""
        options, batches = self.options, workload.batches
        if options.noise is not None:
            return options.noise
        return self.calibrate(options.epsilon, 1 / batches, workload.steps, options.delta)

    def learner(self, workload: Workload) -> Learner:
        size, count, clip = workload.records, workload.batches, self.options.clip
        noise, delta = self.noise(workload), self.options.delta

        def batches() -> list[torch.Tensor]:
            return [(torch.rand(size) < 1 / count).nonzero()[:, 0] for _ in range(count)]

        def accumulate(network: nn.Module, records: Records) -> None:
            for part in records.batches(self.at_once or len(records)):
                losses, norms = losses_and_norms(network, part)
                (losses * (clip / norms).clamp(max=1)).sum().backward()

        def backward(network: nn.Module, batch: Records) -> None:
            if len(batch):
                accumulate(network, batch)
            for parameter in (each for each in network.parameters() if each.requires_grad):
                noised = torch.randn_like(parameter).mul_(noise * clip)
                if parameter.grad is not None:
                    noised += parameter.grad
                # The expected size of a batch: the actual one depends on the records.
                parameter.grad = noised.div_(size / count)

        if noise == 0:
            return Learner(batches, backward, None, accumulate)
        bound = spent(noise, 1 / count, workload.steps, delta)
        guarantee = Guarantee(epsilon=bound.epsilon, delta=delta)
        return Learner(batches, backward, guarantee, accumulate, bound.curve)
