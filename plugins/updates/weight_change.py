"""A fine-tune is one update: whoever has its base has the sum of the training's steps.

1. Take a record's gradient halfway between the base and the release, in each tensor whose start is
   public. Each published checkpoint splits the change into one more round.
2. Match it with the change, in a metric that whitens the attacker's own records' gradients. Where
   that is worthwhile, as for an adapter, first take out of the change what those explain.
3. Make z-scores against other records of the attacker's own, and sum them over the tensors.
4. Add what the embedding's rows show.

It needs no known member.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from cia_cli.plugin import (
    AttackContext,
    Flags,
    Floats,
    Matching,
    NotApplicableError,
    Records,
    Round,
    half_type,
)

from . import ChangeOptions
from .embedding_rows import log_ratios
from .evidence import SIZE_POWER, standardised
from .models import Loader, Weights, halfway, without_decay
from .starts import changes
from .views import Views, mirrored, views_of

_FEWEST_OWN, _NULL_SHARE, _MOST_IN_NULL = 10, 0.2, 200
# Each takes a pass over all records. Further rounds share these.
_MOST_GRADIENT_POINTS = 3
# Of the changed entries, in the largest tensors. A head over a vocabulary is too tall to whiten.
_SHARE, _TALLEST = 0.99, 30_000
# A member's usual z-score, in a round that it was in.
_Z_OF_A_HIT = 2.0
# The embedding has most of the entries, and shows more than all the other tensors do together.
_TABLE_WEIGHT, _FOR_TABLES = 2, "pooled-adam"
_SAMPLED_SIDE, _NEGLIGIBLE, _SMALL = 256, 1e-3, 10**6


def score(context: AttackContext, candidates: Records, options: ChangeOptions) -> Floats:
    rounds, own = context.view.published, context.own_records[: options.own_records]
    if len(own) < _FEWEST_OWN:
        raise NotApplicableError(
            f"The attacker has {len(own)} records of its own, and needs {_FEWEST_OWN}.",
            "Give more non-members.",
        )
    cut = min(int(_NULL_SHARE * len(own)), _MOST_IN_NULL)
    records, own = candidates + own[:cut], own[cut:]
    null = np.arange(len(records)) >= len(candidates)
    search = _Search(context, records, null, own, _views(context, own, options))
    found = (search.scores(*change) for change in changes(rounds, context.view.new))
    if not (telling := [each for each in found if each.any()]):
        raise NotApplicableError(
            "Nothing that the attack can read differs from the base.",
            "Check that --weights is the trained model.",
        )
    scores = np.max(telling, axis=0)
    scores = _by_length(scores, records, null) if context.task.form.generates else scores
    # Times a member's mean, a z-score is a log ratio too.
    ratios = log_ratios(context, rounds[0].start(), rounds[-1].result(), candidates, own)
    return np.asarray(scores[~null] + ratios / _Z_OF_A_HIT)


@dataclass(frozen=True)
class _Search:
    context: AttackContext
    records: Records
    null: Flags
    """Marks those of the `records` that are the attacker's own."""
    own: Records
    """Its others, which whiten and deflate."""
    views: Views

    def scores(self, rounds: Sequence[Round], is_noisy: bool) -> Floats:
        groups = np.array_split(np.arange(len(rounds)), min(len(rounds), _MOST_GRADIENT_POINTS))
        readings = partial(_readings, rounds, is_noisy or bool(self.context.recipe.defences.uses))
        by_round = [
            self._by_round(rounds[group[0] : group[-1] + 1], readings)
            for group in self.context.track(
                groups, "Matching gradients with the change", len(groups)
            )
        ]
        return _over_rounds(np.hstack(by_round), self.null)

    def _by_round(
        self, rounds: Sequence[Round], choose: Callable[[dict[str, int]], list[list[str]]]
    ) -> Floats:
        """Records x rounds, from the gradients halfway through these rounds."""
        signals, null = self.context.signals, self.null
        start, table = rounds[0].start(), signals.embedding
        tall = {n: t for n, t in start.items() if n != table and t.ndim and len(t) >= _TALLEST}
        ends = [_as_from(start, each, tall) for each in rounds]
        sizes = signals.matrix_sizes(start, ends, self.own, _SHARE)
        if not (sizes := {name: n for name, n in sizes.items() if start[name].ndim > 1} or sizes):
            return np.zeros((len(self.records), len(rounds)))
        readings = choose({name: size for name, size in sizes.items() if name != table})
        how = Matching(
            own=self.own,
            tensors=tuple(sizes),
            metrics=tuple(metric for reading in readings for metric in reading),
            views=self.views,
            deflated=True,
            taken_at=halfway(rounds),
            is_only_use=True,
        )
        whole = replace(rounds[0], result=rounds[-1].result)
        matches, lengths = signals.matches(whole, ends, self.records, how)
        z, is_table = standardised(matches, null), np.array([name == table for name in sizes])
        weights = np.array(list(sizes.values())) ** SIZE_POWER * ~is_table
        by_metric = standardised(np.einsum("nvmtr,t->nvmr", z, weights), null)
        parts = np.split(by_metric, np.cumsum([len(each) for each in readings])[:-1], axis=2)
        by_reading = standardised(np.stack([part.sum(axis=2) for part in parts], axis=2), null)
        of_table = how.metrics.index(_FOR_TABLES) if _FOR_TABLES in how.metrics else 0
        z = by_reading + _TABLE_WEIGHT * z[:, :, of_table, is_table].sum(axis=2)[:, :, None]
        shares = lengths / np.linalg.norm(lengths, axis=1, keepdims=True)
        guesses = [np.einsum("nv,nvmr->nmr", shares, z)]
        guesses += [z[:, 0]] * (len(self.views) > 1 and not self.context.recipe.declared)
        # Each is a guess at how the model trained, and the right one shows a member best.
        return np.asarray(standardised(np.concatenate(guesses, axis=1), null).max(axis=1))


def _over_rounds(z: Floats, null: Flags) -> Floats:
    """A record is in every round if they are epochs, and in only some if they are shorter."""
    z = standardised(z, null)
    if z.shape[1] == 1:
        return z[:, 0]
    in_some = np.logaddexp(0, _Z_OF_A_HIT * (z - _Z_OF_A_HIT / 2))
    both = standardised(np.stack([z.sum(axis=1), in_some.sum(axis=1)], axis=1), null)
    return standardised(both.sum(axis=1), null)


def _by_length(z: Floats, texts: Records, null: Flags) -> Floats:
    """A short text leaves little trace, so its low score says little. High scores stay."""
    lengths = (texts.labels >= 0).sum(dim=1).numpy()
    trace = np.minimum(lengths / np.median(lengths[null]), 1) ** 0.5
    return np.asarray(np.maximum(z, trace * z + _Z_OF_A_HIT * (1 - trace**2) / 2))


def _readings(rounds: Sequence[Round], is_noisy: bool, sizes: dict[str, int]) -> list[list[str]]:
    """For each way in which the change may have come about: the metrics to sum over."""
    if (largest := max(sizes, key=sizes.__getitem__, default=None)) is None:
        return [["own"]]
    start, end = rounds[0].start()[largest], rounds[-1].result()[largest]
    is_rounded = bool(half_type(end))
    if not start.any():  # An adapter's change has too few columns to fit a metric on.
        return [["own-half-adam", *["banded"] * is_noisy]]
    # The third allows for noise. On a small model it costs nothing.
    is_noisy |= is_rounded or sum(sizes.values()) < _SMALL
    whole = ["own", "pooled-adam", *["banded-adam"] * is_noisy]
    sample = torch.atleast_2d(start - end).flatten(1)[:_SAMPLED_SIDE, :_SAMPLED_SIDE]
    strengths = torch.linalg.svdvals(sample)
    # Rounding hides whether an adapter was merged.
    may_be_merged = is_rounded or strengths.median() < _NEGLIGIBLE * strengths[0]
    return [whole, *[["low-rank"]] * bool(may_be_merged)]


def _views(context: AttackContext, own: Records, options: ChangeOptions) -> Views:
    """Where nothing is said of the training, pictures may well have been flipped."""
    if context.recipe.declared or own.stored.ndim != 4:
        return views_of(context.recipe, own, options.views)
    return {"as it is": replace, "mirrored": mirrored}


def _as_from(start: Weights, round: Round, left_out: Weights) -> Loader:
    """The model to which that round's change would have led from `start`."""

    def load() -> Weights:
        before = round.start()
        after = without_decay(before, round.result)()
        floats = (name for name in after if after[name].is_floating_point())
        return after | {n: after[n] + (start[n] - before[n]) for n in floats} | left_out

    return load
