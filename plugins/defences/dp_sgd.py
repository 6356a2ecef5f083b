"""DP-SGD at each client (Abadi et al., arXiv 1607.00133), accounted by Opacus in Renyi DP.

Batches are Poisson samples, as the accountant assumes. Each client gets the noise that spends the
budget over all the rounds that it takes part in. Clients' sizes are taken to be public.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from torch import nn

from cia_cli.plugin import (
    Guarantee,
    InputError,
    Learner,
    Records,
    Safeguard,
    Workload,
    losses_and_norms,
)

from . import DpSgdOptions

# Opacus's own orders end at 63, which cannot certify an epsilon below about 0.1.
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 256, 512, 1024]


@dataclass
class DpSgd(Safeguard):
    options: DpSgdOptions

    def learner(self, workload: Workload) -> Learner:
        size, clip = workload.records, self.options.clip
        steps = math.ceil(size / workload.batch_size)
        noise, guarantee = _account(self.options, 1 / steps, steps * workload.epochs)

        def batches() -> list[torch.Tensor]:
            return [(torch.rand(size) < 1 / steps).nonzero()[:, 0] for _ in range(steps)]

        def accumulate(network: nn.Module, part: Records) -> None:
            losses, norms = losses_and_norms(network, part)
            (losses * (clip / norms).clamp(max=1)).sum().backward()

        def backward(network: nn.Module, batch: Records) -> None:
            if len(batch):
                accumulate(network, batch)
            for parameter in (each for each in network.parameters() if each.requires_grad):
                noised = noise * clip * torch.randn_like(parameter)
                if parameter.grad is not None:
                    noised += parameter.grad
                # The expected size of a batch: the actual one depends on the records.
                parameter.grad = noised / (size / steps)

        return Learner(batches, backward, guarantee, accumulate)


@cache
def _account(options: DpSgdOptions, rate: float, steps: int) -> tuple[float, Guarantee | None]:
    """The noise multiplier, and what it guarantees."""
    noise, delta = options.noise, options.delta
    if noise == 0:
        return 0, None
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            noise = noise or get_noise_multiplier(
                target_epsilon=options.epsilon,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                epsilon_tolerance=options.epsilon / 100,
                alphas=_ORDERS,
            )
        except ValueError as error:
            raise InputError(
                f"No noise brings DP-SGD down to epsilon {options.epsilon:g}.",
                "Raise defence.dp-sgd.epsilon.",
            ) from error
        accountant = RDPAccountant()
        accountant.history = [(noise, rate, steps)]
        epsilon = accountant.get_epsilon(delta, alphas=_ORDERS)
    return noise, Guarantee(epsilon=max(epsilon, 0), delta=delta)
