"""An L2 penalty on every parameter, as the `weight_decay` of torch's SGD is."""

from dataclasses import dataclass

from torch import nn

from cia_cli.plugin import Safeguard

from . import WeightDecayOptions


@dataclass
class WeightDecay(Safeguard):
    options: WeightDecayOptions

    def adjust_gradients(self, network: nn.Module) -> None:
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach(), alpha=self.options.strength)
