"""A rule for each type of layer. LoRA needs none of its own: it is two dense layers."""

# Importing a module registers its rules.
from cia_cli.signals.rules import convolution, dense, norms, recurrent

__all__ = ["convolution", "dense", "norms", "recurrent"]
