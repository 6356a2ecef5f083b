"""Filling in hidden tokens, as BERT does."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cia_cli.core.records import IGNORED, Records
from cia_cli.core.task import called
from cia_cli.tasks.language_model import LanguageModel, token_outputs

TURNS = 4
"""Each costs a pass. With fewer, a hidden token would have far less context than in training."""
# As transformers' collator has them: the share that is chosen, and what becomes of those.
_CHOSEN, _HIDDEN, _SWAPPED = 0.15, 0.8, 0.1


class MaskedLanguageModel(LanguageModel):
    """A record is its text with nothing hidden. The network's `mask_token_id` hides a token.

    Nobody knows which tokens a training hid. So every fourth is hidden in turn, and each is scored
    once: the loss and its gradient then stand for the mean over all that training might have drawn.
    """

    labels = "gaps"

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        scored = batch.labels != IGNORED
        scored[:, 0] = False  # The start token, which has no output in any language model's task.
        if network.training:
            return _at_random(network, batch, scored)
        turn = scored.cumsum(dim=1) % TURNS
        hidden = scored[:, None] & (turn[:, None] == torch.arange(TURNS).to(turn)[:, None])
        copies = batch[torch.arange(len(batch)).to(turn).repeat_interleave(TURNS)]
        shown = copies.stored.masked_fill(hidden.flatten(0, 1), _mask_token(network))

        def when_hidden(values: Tensor) -> Tensor:
            """Records x positions: each position's values in the turn that hid it."""
            values = values.unflatten(0, (len(batch), TURNS))
            return values.take_along_dim(turn[:, None, : values.shape[2], None], dim=1)[:, 0]

        # The head is a large part of the work, so it is spared the other turns.
        head: Any = getattr(network, "get_output_embeddings", lambda: None)()
        with (
            head.register_forward_pre_hook(lambda _, x: when_hidden(*x)) if head else nullcontext()
        ):
            logits = called(network, replace(copies, stored=shown))
        logits = logits if len(logits) == len(batch) else when_hidden(logits)
        return token_outputs(logits[scored[:, : logits.shape[1]]], batch.labels[:, 1:])


def _at_random(network: nn.Module, batch: Records, scored: Tensor) -> Tensor:
    """Outputs whose loss is the mean over the chosen tokens, of which each record has some."""
    draw, fate, other = torch.rand(len(batch), 3, scored.shape[1], device=scored.device).unbind(1)
    draw = draw.where(scored, 1)
    chosen = scored & (draw <= draw.amin(dim=1, keepdim=True).clamp_min(_CHOSEN))
    known: Any = getattr(network, "config", None)
    others = (other * getattr(known, "vocab_size", _mask_token(network))).long()
    shown = batch.stored.where(~chosen | (fate >= _HIDDEN + _SWAPPED), others)
    shown = shown.masked_fill(chosen & (fate < _HIDDEN), _mask_token(network))
    logits = called(network, replace(batch, stored=shown))
    labels = batch.labels.where(chosen, IGNORED)[:, 1:]
    outputs = token_outputs(logits[chosen[:, : logits.shape[1]]], labels)
    return outputs * (scored.sum(dim=1) / chosen.sum(dim=1).clamp_min(1))[:, None]


def _mask_token(network: Any) -> int:
    return int(network.mask_token_id)
