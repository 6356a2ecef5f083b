"""Clipping with Gaussian noise, at each client or at the server.

The server's noise is scaled by the largest weight in the mean, which is how far one client can
move it. A run claims no epsilon for either, and only their lines for Flower state one.
"""

from dataclasses import dataclass

import torch

from cia_cli.plugin import Handover, Outline, Safeguard

from . import NoiseOptions


@dataclass
class ClientNoise(Safeguard):
    options: NoiseOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        return _noised(_clipped(change, self.options.clip), self.options.noise * self.options.clip)

    def handover(self, outline: Outline) -> Handover:
        # The accountant takes seconds to import, and training does not need it.
        from .for_flower import at_the_client

        return at_the_client(self.options, outline)


@dataclass
class ServerNoise(Safeguard):
    options: NoiseOptions

    def receive(self, change: torch.Tensor) -> torch.Tensor:
        return _clipped(change, self.options.clip)

    def release(self, change: torch.Tensor, largest_share: float) -> torch.Tensor:
        return _noised(change, self.options.noise * self.options.clip * largest_share)

    def handover(self, outline: Outline) -> Handover:
        from .for_flower import at_the_server

        return at_the_server(self.options, outline)


def _clipped(change: torch.Tensor, length: float) -> torch.Tensor:
    return change[None].renorm(2, 0, length)[0]


def _noised(change: torch.Tensor, deviation: float) -> torch.Tensor:
    return change + deviation * torch.randn_like(change)
