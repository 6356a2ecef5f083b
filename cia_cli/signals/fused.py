"""Rules for layers that torch computes inside one function, where no `Tap` can note their parts."""

from typing import Any

import torch
from torch import nn

from cia_cli.signals.factors import Factors
from cia_cli.signals.tap import Tap, summed_errors

State = tuple[torch.Tensor, ...]
"""The hidden state, and an LSTM's cell."""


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
    """Its four dense layers are done here, and torch's function gets identities in their place."""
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


def recurrent(layer: Any, tap: Tap, input: Any, hx: Any = None) -> Any:
    """Unrolled, so that each step is a position."""
    if not isinstance(input, torch.Tensor) or input.ndim != 3 or layer.proj_size:
        return type(layer).forward(layer, input, hx)
    steps = input.transpose(0, 1) if layer.batch_first else input
    directions, is_lstm = ("", "_reverse")[: 1 + layer.bidirectional], layer.mode == "LSTM"
    zeros = steps.new_zeros(layer.num_layers * len(directions), steps.shape[1], layer.hidden_size)
    firsts = (zeros,) * (1 + is_lstm) if hx is None else hx if is_lstm else (hx,)
    lasts: list[State] = []
    for level in range(layer.num_layers):
        steps = nn.functional.dropout(steps, layer.dropout, layer.training and level > 0)
        halves = []
        for direction in directions:
            first = tuple(each[len(lasts)] for each in firsts)
            ordered = steps.flip(0) if direction else steps
            hidden, last = _unrolled(layer, tap, f"l{level}{direction}", ordered, first)
            halves.append(hidden.flip(0) if direction else hidden)
            lasts.append(last)
        steps = torch.cat(halves, dim=2)
    final = tuple(torch.stack(each) for each in zip(*lasts, strict=True))
    return steps.transpose(0, 1) if layer.batch_first else steps, final if is_lstm else final[0]


def _unrolled(
    layer: Any, tap: Tap, suffix: str, steps: torch.Tensor, state: State
) -> tuple[torch.Tensor, State]:
    weight, bias = getattr(layer, f"weight_hh_{suffix}"), getattr(layer, f"bias_hh_{suffix}", None)
    given = tap.linear(
        steps, getattr(layer, f"weight_ih_{suffix}"), getattr(layer, f"bias_ih_{suffix}", None)
    )
    # Added to each step's product, so that one tensor collects the errors of all steps.
    offsets = torch.zeros_like(given, requires_grad=True) + (0 if bias is None else bias)
    matrix, hidden = weight.T, [state[0]]
    for from_input, offset in zip(given, offsets, strict=True):
        state = _step(layer.mode, from_input, offset.addmm(state[0], matrix), state)
        hidden.append(state[0])
    states = torch.stack(hidden)
    tap.note(weight, states[:-1], offsets, Factors)
    tap.note(bias, states[:-1], offsets, summed_errors)
    return states[1:], state


def _step(mode: str, from_input: torch.Tensor, from_state: torch.Tensor, state: State) -> State:
    both = from_input + from_state
    if mode == "LSTM":
        admit, keep, new, emit = both.chunk(4, dim=1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return emit.sigmoid() * cell.tanh(), cell
    if mode == "GRU":
        reset, keep, _ = both.sigmoid().chunk(3, dim=1)
        new = (from_input.chunk(3, dim=1)[2] + reset * from_state.chunk(3, dim=1)[2]).tanh()
        return (new + keep * (state[0] - new),)
    return (both.tanh() if mode == "RNN_TANH" else both.relu(),)
