"""torch's attention, which does its four dense layers inside one function.

They are done here, where they can be noted, and that function gets identities in their place.
"""

from typing import Any

import torch
from torch import nn

from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Tap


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
