"""Finds out how a trainer made tokens of its records, which a model's folder does not say.

The evidence is how the model, and its base if there is one, do on a few records. Each choice stays
at TRL's default unless that evidence is clear.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import InputError
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.data.encoders.token_rows import IDS, Row, padded
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.table import Table
from cia_cli.schema.profile import TextFormat

Scorer = Callable[[Records], Floats]
"""Gives each token's log-probability, from the second token on."""

SAMPLE = 32
_FOR_LAYOUTS = 12
_ERRORS = 3
"""A mean is clear if it is this many standard errors from 0."""
_LAYOUTS = ("template", "joined", "spaced", "lines", "paragraphs", "alpaca")
_USUAL_CUTS = (16, 32, 64, 128, 256, 512, 1024, 2048)
# Training on answers alone also helps with prompts, so their gain is set against the answers'.
_HARDLY, _ABOUT_AS_MUCH = 0.1, 0.5
# A token that stands in every record is soon learnt. With a loss above this, it never trained.
_UNLEARNT = 3.0
_WORDS = {
    "template": "the chat template",
    "joined": "the turns joined directly",
    "spaced": "the turns joined by a space",
    "lines": "each turn on a line",
    "paragraphs": "each turn in a paragraph",
    "alpaca": "Alpaca's prompt",
}


@dataclass(frozen=True)
class _Scored:
    """One record's tokens but the first."""

    tuned: Floats
    gain: Floats
    """Over the base. With no base, that is the log-probability itself."""
    ids: Ints
    answer: Flags
    special: Flags


@dataclass(frozen=True)
class Trial:
    """`members` and `others` are samples that are neither evaluated nor used to calibrate."""

    encoder: Tokens
    members: Table
    others: Table
    tuned: Scorer
    base: Scorer | None
    _known: dict[tuple[int, ...], tuple[Floats, Floats]] = field(default_factory=dict)

    def format(self) -> TextFormat:
        """Keeps what the user has set."""
        given = self.encoder.format or TextFormat()
        if given.layout is None and self.encoder.has_turns(self.members):
            layouts = [given.model_copy(update={"layout": each}) for each in _LAYOUTS]
            given = self._best(given, layouts)
        chosen = self._settled(given)
        if given.start is None:
            chosen = self._best(chosen, [chosen.model_copy(update={"start": not chosen.start})])
        if given.end is None and chosen.end:
            chosen = chosen.model_copy(update={"end": self._learnt_the_end(chosen)})
        if given.loss is None and self.encoder.has_turns(self.members):
            chosen = chosen.model_copy(update={"loss": self._loss(chosen)})
        return chosen

    def cut(self, style: TextFormat) -> int | None:
        """A usual length up to which members stand out, and after which they surely do not."""
        members = self._scored(style, self.members)
        for cut in (n for n in _USUAL_CUTS if sum(len(r.ids) > n for r in members) >= SAMPLE / 2):
            sides = members, self._scored(style, self.others)
            before, after = (
                _gap(*([r.gain[part].mean() for r in side if len(r.ids) > cut] for side in sides))
                for part in (slice(cut // 2, cut - 1), slice(cut - 1, None))
            )
            # Where the rest is easy to predict, it may have trained and still show nothing.
            is_hard = np.mean([r.tuned[cut:].mean() for r in members if len(r.ids) > cut]) < -1
            if is_hard and before[0] > 0 and after[0] <= 0 and after[1] < before[0] / 2:
                return cut
        return None

    def _best(self, usual: TextFormat, others: list[TextFormat]) -> TextFormat:
        """That under which the model predicts the same words best, and not thanks to its base."""
        lengths = [len(row[IDS]) for row in self._rows(usual, self.members)]
        short = np.argsort(lengths, kind="stable")[: 2 * _FOR_LAYOUTS][-_FOR_LAYOUTS:]
        table = replace(self.members, arrow=self.members.arrow.take(short))
        best, most, first = usual, 0.0, self._scored(usual, table)
        for other in others:
            # A template may refuse these records, or there may be none.
            with suppress(InputError):
                pairs = zip(first, self._scored(other, table), strict=True)
                tuned, gain = zip(*(_advantage(*pair) for pair in pairs), strict=True)
                # A few large advantages widen the bounds, though every record may agree.
                is_clear = _bounds(tuned)[0] > 0 or sum(t > 0 for t in tuned) == _FOR_LAYOUTS
                if is_clear and np.mean(gain) > 0 and np.mean(tuned) > most:
                    best, most = other, float(np.mean(tuned))
        return best

    def _learnt_the_end(self, style: TextFormat) -> bool:
        end = self.encoder.tokenizer.eos_token_id
        if not (ended := [r for r in self._scored(style, self.members) if r.ids[-1] == end]):
            return True
        # A model that knew only how long records are would give it one in that length.
        surprise = np.mean([-r.tuned[-1] - math.log(len(r.ids)) for r in ended])
        fell = self.base is not None and _bounds([r.gain[-1] for r in ended])[1] < 0
        return bool(surprise < (0 if fell else _UNLEARNT - 1))

    def _loss(self, style: TextFormat) -> str | None:
        members, others = (self._scored(style, each) for each in (self.members, self.others))

        def gains(side: list[_Scored], answer: bool) -> list[float]:
            words = (r.gain[(r.answer == answer) & ~r.special] for r in side)
            return [each.mean() for each in words if len(each)]

        if not (gains(members, False) and gains(members, True)):
            return style.loss
        in_prompts, in_answers = (_gap(gains(members, a), gains(others, a)) for a in (False, True))
        if in_prompts[0] > 0:
            return "all"
        if in_answers[0] > 0 and in_prompts[1] < np.mean(in_answers):
            return "answers"
        # No member stands out, so it comes down to whether the model got better at prompts at all.
        if not self.base:
            marks = np.concatenate([r.tuned[~r.answer & r.special] for r in members])
            return "answers" if len(marks) and marks.mean() < -_UNLEARNT else style.loss
        losses = [replace(r, gain=r.gain - r.tuned) for r in members]
        before = [max(float(np.mean(gains(losses, a))), 1e-6) for a in (False, True)]
        alike = max(float(np.mean(gains(members, True))), 0) * before[0] / before[1]
        low, high = _bounds(gains(members, False))
        if low > _ABOUT_AS_MUCH * alike:
            return "all"
        return "answers" if low <= 0 and high < _HARDLY * alike else style.loss

    def _settled(self, style: TextFormat) -> TextFormat:
        return replace(self.encoder, format=style).settled(self.members)

    def _rows(self, style: TextFormat, table: Table) -> list[Row]:
        marked = style.model_copy(update={"loss": "answers"})
        return replace(self.encoder, format=marked).rows(table)

    def _scored(self, style: TextFormat, table: Table) -> list[_Scored]:
        rows, tokenizer = self._rows(style, table), self.encoder.tokenizer
        if new := list(dict.fromkeys(t for r in rows if (t := tuple(r[IDS])) not in self._known)):
            whole = [{IDS: [*t], MASK: [1] * len(t), "labels": [*t]} for t in new]
            tensors = padded(whole, max(map(len, new)), 0)
            labels = tensors.pop("labels")
            records = replace(Records.unlabelled(tensors), labels=labels)
            tuned = self.tuned(records)
            gains = tuned - self.base(records) if self.base else tuned
            for tokens, own, gain in zip(new, tuned, gains, strict=True):
                self._known[tokens] = own[: len(tokens) - 1], gain[: len(tokens) - 1]
        special, scored = list(_special_ids(tokenizer)), []
        for row in rows:
            ids, answer = np.array(row[IDS][1:]), np.array(row["labels"][1:]) != IGNORED
            scored.append(
                _Scored(*self._known[tuple(row[IDS])], ids, answer, np.isin(ids, special))
            )
        return scored


def described(style: TextFormat, has_turns: bool, width: int) -> str:
    parts = [_WORDS[str(style.layout)] if has_turns else "plain text"]
    if style.layout != "template" or style.start:
        parts += [f"{'a' if style.start else 'no'} start token"]
    if style.layout != "template":
        parts += [f"{'an' if style.end else 'no'} end token"]
    parts += ["a loss on the answers" if has_turns and style.loss == "answers" else "a loss on all"]
    return (
        f"The records are read as: {', '.join(parts)}, at most {width:,} tokens. If the training "
        "read them otherwise, set data.format and data.max_tokens."
    )


def _special_ids(tokenizer: Any) -> Iterator[int]:
    yield from tokenizer.all_special_ids
    yield from (n for n, token in tokenizer.added_tokens_decoder.items() if token.special)


def _advantage(usual: _Scored, other: _Scored) -> tuple[float, float]:
    """Of the `other`, in log-probability and in gain, on as many of the answer's last words."""
    words = [np.flatnonzero(each.answer & ~each.special) for each in (usual, other)]
    count = min(map(len, words))
    ours, theirs = (each[len(each) - count :] for each in words)
    tuned = other.tuned[theirs].sum() - usual.tuned[ours].sum()
    gain = other.gain[theirs].sum() - usual.gain[ours].sum()
    return float(tuned) / max(count, 1), float(gain) / max(count, 1)


def _bounds(values: Any) -> tuple[float, float]:
    return _gap(values, [0.0, 0.0])


def _gap(first: Any, second: Any) -> tuple[float, float]:
    """The least and the most by which the first mean may exceed the second."""
    if min(len(first), len(second)) < 2:
        return -math.inf, math.inf
    error = math.sqrt(sum(np.var(each, ddof=1) / len(each) for each in (first, second)))
    gap = float(np.mean(first) - np.mean(second))
    return gap - _ERRORS * error, gap + _ERRORS * error
