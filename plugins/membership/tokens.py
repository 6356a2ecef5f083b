"""Attacks on a language model's probabilities, token by token.

A token's gain is its log-probability under the tuned model, less that under its base.

Departure: short texts tie under `windows` and `error-zone`, so the mean gain breaks ties.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cia_cli.plugin import AttackContext, Flags, Floats, NotApplicableError, Options, Records

from . import MinKOptions

_WIDTHS = np.unique(np.geomspace(2, 40, 10).round().astype(int))
_TIE_BREAK, _TINY = 1e-6, 1e-12


def reference_ratio(context: AttackContext, candidates: Records, options: Options) -> Floats:
    pairs = _tuned_and_base(context, candidates)
    return -np.array([t.log_p.sum() / min(b.log_p.sum(), -_TINY) for t, b in pairs])


def min_k(context: AttackContext, candidates: Records, options: MinKOptions) -> Floats:
    texts = _texts(context, context.view.final_model(), candidates)
    return np.array([np.sort(t.z)[: math.ceil(options.share * len(t.z))].mean() for t in texts])


def windows(context: AttackContext, candidates: Records, options: Options) -> Floats:
    def score(gains: Floats) -> float:
        sums = np.append(0, gains.cumsum())
        widths = _WIDTHS[len(gains) >= _WIDTHS] if len(gains) > 1 else [1]
        share = np.mean([(sums[width:] > sums[:-width]).mean() for width in widths])
        return float(share + _TIE_BREAK * np.tanh(gains.mean()))

    return np.array([score(t.log_p - b.log_p) for t, b in _tuned_and_base(context, candidates)])


def error_zone(context: AttackContext, candidates: Records, options: Options) -> Floats:
    def score(gains: Floats, wrong: Flags) -> float:
        # This ranks as the rises over the falls do, and stays finite.
        rises, moves = gains[wrong].clip(min=0).sum(), np.abs(gains[wrong]).sum()
        share = rises / max(moves, _TINY) if wrong.any() else 1
        return float(share + _TIE_BREAK * np.tanh(gains.mean()))

    pairs = _tuned_and_base(context, candidates)
    return np.array([score(t.log_p - b.log_p, t.first_guess == 0) for t, b in pairs])


@dataclass(frozen=True)
class _Text:
    """A value for each token that has a loss."""

    log_p: Floats
    z: Floats
    first_guess: Floats


def _texts(context: AttackContext, model: Any, records: Records) -> list[_Text]:
    outputs = context.signals.logits(model, records).reshape(len(records), -1, 3)
    scored = records.labels[:, 1:].numpy() >= 0
    return [_Text(*row[counted].T) for row, counted in zip(outputs, scored, strict=True)]


def _tuned_and_base(context: AttackContext, records: Records) -> Iterator[tuple[_Text, _Text]]:
    models = context.view.final_model(), context.signals.base_model()
    tuned, base = (_texts(context, model, records) for model in models)
    if all(np.array_equal(t.log_p, b.log_p) for t, b in zip(tuned, base, strict=True)):
        raise NotApplicableError(
            "The model answers just as its base does, so the two cannot be compared.",
            "Name the base with --model, and the fine-tune with --weights.",
        )
    return zip(tuned, base, strict=True)
