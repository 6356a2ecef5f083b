"""Embeddings. A token adds the error at its position to its own row."""

import torch
from torch import nn

from cia_cli.signals.factors import Lookups
from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Tap


@layer_rule(nn.Embedding)
def embedding(layer: nn.Embedding, tap: Tap, input: torch.Tensor) -> torch.Tensor:
    def read(tokens: torch.Tensor, errors: torch.Tensor) -> Lookups:
        if layer.padding_idx is not None:
            errors = errors * (tokens != layer.padding_idx)[..., None]
        return Lookups(tokens.long(), errors, layer.num_embeddings)

    outputs = nn.Embedding.forward(layer, input)
    if not layer.scale_grad_by_freq:
        tap.note(layer.weight, input, outputs, read)
    return outputs
