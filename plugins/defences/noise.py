"""Clipping with Gaussian noise, at each client or at the server.

The server's noise is scaled by the largest weight in the mean, which is how far one client can
move it. No epsilon is claimed for either.
"""

from dataclasses import dataclass

import torch

from cia_cli.plugin import Safeguard

from . import NoiseOptions


@dataclass
class ClientNoise(Safeguard):
    options: NoiseOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        return _noised(_clipped(change, self.options.clip), self.options.noise * self.options.clip)


@dataclass
class ServerNoise(Safeguard):
    options: NoiseOptions

    def receive(self, change: torch.Tensor) -> torch.Tensor:
        return _clipped(change, self.options.clip)

    def release(self, change: torch.Tensor, largest_share: float) -> torch.Tensor:
        return _noised(change, self.options.noise * self.options.clip * largest_share)


def _clipped(change: torch.Tensor, length: float) -> torch.Tensor:
    return change[None].renorm(2, 0, length)[0]


def _noised(change: torch.Tensor, deviation: float) -> torch.Tensor:
    return change + deviation * torch.randn_like(change)
