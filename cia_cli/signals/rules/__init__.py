"""A rule for each type of layer. LoRA needs none of its own: it is two dense layers."""

from cia_cli.signals.rules import attention, convolution, dense, embedding, norms, recurrent
from cia_cli.signals.rules.registry import layer_rule, rule_for

__all__ = [
    "attention",
    "convolution",
    "dense",
    "embedding",
    "layer_rule",
    "norms",
    "recurrent",
    "rule_for",
]
