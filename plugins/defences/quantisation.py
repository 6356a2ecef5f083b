"""Stochastic rounding, which leaves an update's expected value as it is."""

from dataclasses import dataclass

import torch

from cia_cli.plugin import Safeguard

from . import QuantisationOptions


@dataclass
class Quantisation(Safeguard):
    options: QuantisationOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        step: torch.Tensor = change.abs().max() / (2 ** (self.options.bits - 1) - 1)
        return (change / step + torch.rand_like(change)).floor() * step if step else change
