"""Predicting each next token. A record's loss is the mean over the tokens that have a label."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from cia_cli.base.arrays import Ints
from cia_cli.core.records import IGNORED, Records
from cia_cli.core.task import Task, called
from cia_cli.schema.specs import LabelForm

_LENGTHS = ("shortest quarter", "second quarter", "third quarter", "longest quarter")
_USUAL_VOCABULARY, _ROWS_AT_ONCE = 50_000, 16


class LanguageModel(Task):
    """Logits would take megabytes a record, so the outputs are three numbers for each token.

    They are its log-probability, the same as a z-score over the vocabulary, and whether it was
    the model's first guess. In a pass that takes gradients, the last two are left at 0.
    """

    labels: ClassVar[LabelForm] = "tokens"
    quality_name = "token accuracy"

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        labels = batch.labels[:, 1:]
        return token_outputs(_logits_at(network, batch, labels != IGNORED), labels)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs[:, ::3].sum(dim=1) / _counts(labels).clamp_min(1)

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        return float(outputs[:, 2::3].sum() / _counts(labels).sum())

    def baseline(self, labels: Tensor) -> float:
        tokens = labels[:, 1:][labels[:, 1:] != IGNORED]
        return int(tokens.bincount().max()) / len(tokens)

    def blank_loss(self, labels: Tensor, outputs: int) -> float:
        return math.log(_USUAL_VOCABULARY)

    def groups(self, labels: Tensor, among: Tensor) -> Ints:
        ends = np.quantile(_counts(among).numpy(), [0.25, 0.5, 0.75])
        return np.searchsorted(ends, _counts(labels).numpy())

    def group_names(self, names: Sequence[str]) -> Sequence[str]:
        return _LENGTHS


def token_outputs(logits: Tensor, labels: Tensor) -> Tensor:
    """The three numbers for each position. `logits` has a row for each of those with a label."""
    scored = labels != IGNORED
    tokens, log_probabilities = labels[scored], logits.float().log_softmax(dim=1)
    values = log_probabilities.new_zeros(len(tokens), 3)
    values[:, 0] = log_probabilities.gather(1, tokens[:, None])[:, 0]
    if not torch.is_grad_enabled():
        parts = (each.split(_ROWS_AT_ONCE) for each in (log_probabilities, tokens))
        values[:, 1:] = torch.cat([_standing(*part) for part in zip(*parts, strict=True)])
    outputs = values.new_zeros(*scored.shape, 3)
    outputs[scored] = values
    return outputs.flatten(1)


def _counts(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != IGNORED).sum(dim=1)


def _logits_at(network: nn.Module, batch: Records, scored: Tensor) -> Tensor:
    """Tokens x vocabulary. A frozen head is half the work, so it is spared the other positions."""

    def chosen(values: Tensor) -> Tensor:
        width = min(values.shape[1], scored.shape[1])
        return values[:, :width][scored[:, :width]]

    head: Any = getattr(network, "get_output_embeddings", lambda: None)()
    spared = head is not None and not any(each.requires_grad for each in head.parameters())
    hook = head.register_forward_pre_hook(lambda _, x: chosen(x[0])[None]) if spared else None
    with hook or nullcontext():
        logits: Tensor = called(network, batch)
    if logits.ndim != 3:
        raise ValueError(f"it gave shape {tuple(logits.shape)}, not records x tokens x vocabulary")
    return logits[0] if spared else chosen(logits)


def _standing(log_probabilities: Tensor, tokens: Tensor) -> Tensor:
    """Each token's z-score under the model's own distribution, and whether it is the likeliest."""
    log_probabilities = log_probabilities.clamp_min(-80)  # A banned token has minus infinity.
    weighted = log_probabilities.exp() * log_probabilities
    mean = weighted.sum(dim=1)
    variance = (weighted * log_probabilities).sum(dim=1) - mean.square()
    own = log_probabilities.gather(1, tokens[:, None])[:, 0]
    z = (own - mean) / variance.clamp_min(1e-12).sqrt()
    return torch.stack([z, (own >= log_probabilities.amax(dim=1)).to(z)], dim=1)
