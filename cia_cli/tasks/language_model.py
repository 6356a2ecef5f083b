"""Predicting each next token. A record's loss is the mean over the tokens that have a label."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from cia_cli.base.arrays import Ints
from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.records import IGNORED, Records
from cia_cli.core.task import Task, called
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.metrics import OF_TOKENS
from cia_cli.schema.specs import LabelForm
from cia_cli.stats.quality import mean_error
from cia_cli.tasks import vocabulary
from cia_cli.tasks.metrics import share_of

_LENGTHS = ("shortest quarter", "second quarter", "third quarter", "longest quarter")
_USUAL_VOCABULARY = 50_000
_LARGEST_EXPONENT = 700
# Marks on a head: whether the model changes what it gives, as Gemma does by a cap.
_PLAIN, _BENT = "_cia_gives_the_logits", "_cia_logits_are_changed"


class LanguageModel(Task):
    """Logits would take megabytes a record, so the outputs are three numbers for each token.

    They are its log-probability, the same as a z-score over the vocabulary, and whether it was
    the model's first guess. In a pass that takes gradients, the last two are left at 0.
    """

    labels: ClassVar[LabelForm] = "tokens"
    quality_name = "token accuracy"
    metrics = OF_TOKENS

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        labels = batch.labels[:, 1:]
        at = (labels != IGNORED).nonzero(as_tuple=True)
        return _placed(_values_at(network, batch, at, labels[at]), at, labels)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs[:, ::3].sum(dim=1) / _counts(labels).clamp_min(1)

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        return float(outputs[:, 2::3].sum() / _counts(labels).sum())

    def figures(self, held: HeldOut) -> Figures:
        """Each token counts alike, so a long text weighs more than a short one."""
        counts, right = _counts(held.labels).numpy(), held.outputs[:, 2::3].sum(dim=1).numpy()
        losses, perplexity = self.losses(held.outputs, held.labels).numpy(), None
        loss = mean_error(losses, held.groups, counts) if counts.any() else None
        if loss and loss.high < _LARGEST_EXPONENT:
            perplexity = Figure(**{end: math.exp(each) for end, each in loss})
        return {"token_accuracy": share_of(right, counts, held.groups), "perplexity": perplexity}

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
    at = (labels != IGNORED).nonzero(as_tuple=True)
    return _placed(vocabulary.of_logits(logits, labels[at]), at, labels)


def _placed(values: Tensor, at: tuple[Tensor, ...], labels: Tensor) -> Tensor:
    return values.new_zeros(*labels.shape, 3).index_put(at, values.to(labels.device)).flatten(1)


def _counts(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != IGNORED).sum(dim=1)


def _values_at(
    network: nn.Module, batch: Records, at: tuple[Tensor, ...], tokens: Tensor
) -> Tensor:
    """A head that needs no gradient is spared the other positions, and is applied in chunks."""
    head: Any = getattr(network, "get_output_embeddings", lambda: None)()
    trains = head is not None and any(each.requires_grad for each in head.parameters())
    if head is None or (trains and torch.is_grad_enabled()):
        return vocabulary.of_logits(_logits(network, batch)[at], tokens)
    in_chunks = type(head) is nn.Linear and not {"forward", _BENT} & vars(head).keys()
    states, given = [], []

    def chosen(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        states.append(inputs[0][at])
        return states[0][None, :1] if in_chunks else states[0][None]

    def note(_: nn.Module, inputs: object, outputs: Tensor) -> None:
        given.append(outputs[:, :1].detach().clone())

    with head.register_forward_pre_hook(chosen), head.register_forward_hook(note):
        logits = _logits(network, batch)
    if not in_chunks:
        return vocabulary.of_logits(logits[0], tokens)
    if _PLAIN not in vars(head) and not logits.equal(given[0].to(logits)):
        vars(head)[_BENT] = True
        return _values_at(network, batch, at, tokens)
    vars(head)[_PLAIN] = True
    return vocabulary.of_states(states[0], head, tokens)


def _logits(network: nn.Module, batch: Records) -> Tensor:
    logits: Tensor = called(network, batch)
    if logits.ndim != 3:
        raise ValueError(f"it gave shape {tuple(logits.shape)}, not records x tokens x vocabulary")
    return logits
