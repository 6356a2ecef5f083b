"""Dense layers, also inside attention, and embeddings, which are dense layers on one-hot rows.

Every axis of a dense layer's input but the last counts records or positions.
"""

from typing import Any

import torch
from torch import nn

from cia_cli.signals.factors import Factors, Lookups
from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Folding, Tap, summed_errors


@layer_rule(nn.Linear)
def linear(layer: nn.Linear, tap: Tap, input: torch.Tensor) -> torch.Tensor:
    return tap.linear(input, layer.weight, layer.bias)


@layer_rule("transformers.pytorch_utils.Conv1D")
def transposed_linear(layer: Any, tap: Tap, x: torch.Tensor) -> torch.Tensor:
    """GPT-2's dense layer, which stores its weight as inputs x outputs."""
    outputs: torch.Tensor = type(layer).forward(layer, x)
    tap.note(layer.weight, x, outputs, Factors, folding=Folding(order=(1, 0)))
    tap.note(layer.bias, x, outputs, summed_errors)
    return outputs


@layer_rule(nn.MultiheadAttention)
def attention(
    layer: Any,
    tap: Tap,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_padding_mask: torch.Tensor | None = None,
    need_weights: bool = True,
    attn_mask: torch.Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """torch does its four dense layers inside one function.

    They are done here, where they can be noted, and that function gets identities in their place.
    """
    swapped = layer.batch_first and query.ndim == 3
    queries, keys, values = (
        each.transpose(0, 1) if swapped else each
        for each in _projected(layer, tap, query, key, value)
    )
    identity = torch.eye(layer.embed_dim, dtype=queries.dtype, device=queries.device)
    mixed, weights = nn.functional.multi_head_attention_forward(
        *(queries, keys, values, layer.embed_dim, layer.num_heads, None, None),
        *(layer.bias_k, layer.bias_v, layer.add_zero_attn, layer.dropout, identity, None),
        *(layer.training, key_padding_mask, need_weights, attn_mask),
        *(True, identity, identity, identity),
        average_attn_weights=average_attn_weights,
        is_causal=is_causal,
    )
    outputs = tap.linear(mixed, layer.out_proj.weight, layer.out_proj.bias)
    return (outputs.transpose(0, 1) if swapped else outputs).clone(), weights


def _projected(layer: Any, tap: Tap, *given: torch.Tensor) -> list[torch.Tensor]:
    weight, bias = layer.in_proj_weight, layer.in_proj_bias
    if weight is None:
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return list(map(tap.linear, given, weights, biases))
    whole = {each: tap.linear(each, weight, bias) for each in dict.fromkeys(given)}
    return [whole[each].chunk(3, dim=-1)[third] for third, each in enumerate(given)]


@layer_rule(nn.Embedding)
def embedding(layer: nn.Embedding, tap: Tap, input: torch.Tensor) -> torch.Tensor:
    """A token adds the error at its position to its own row."""

    def read(tokens: torch.Tensor, errors: torch.Tensor) -> Lookups:
        if layer.padding_idx is not None:
            errors = errors * (tokens != layer.padding_idx)[..., None]
        return Lookups(tokens.long(), errors, layer.num_embeddings)

    outputs = nn.Embedding.forward(layer, input)
    if not layer.scale_grad_by_freq:
        tap.note(layer.weight, input, outputs, read)
    return outputs
