"""Which of a record's tokens a language model is asked to write, given all those before them.

They are the last that it learnt, which in a chat are the last answer whether or not the other turns
had a loss. What records commonly open or end with, such as a system turn or a signature, tells
nothing of one record. So it is no prompt by itself, and it is not asked for.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

import numpy as np

from cia_cli.base.arrays import Flags, Ints
from cia_cli.core.records import IGNORED, MASK, Records

# Twenty tokens are a sentence. Fewer than four are a label, or a phrase that anyone would guess.
FEWEST_TOKENS, MOST_TOKENS = 4, 20
# An opening or an ending is common if a tenth of that many other records have it.
_COMPARED, _COMMON = 30, 0.1


def continuations(records: Records, others: Records) -> Flags:
    """Records x positions. A record that is too short has none. `others` show what is common."""
    texts = [tokens for tokens, _ in _texts(others[:_COMPARED])]
    backwards = [tokens[::-1] for tokens in texts]
    asked = np.zeros(records.labels.shape, dtype=bool)
    for row, (tokens, places) in enumerate(_texts(records)):
        opening, end = _common(tokens, texts), len(tokens) - _common(tokens[::-1], backwards)
        unlearnt = np.flatnonzero(records.labels[row].numpy()[places[:end]] == IGNORED)
        start = unlearnt.max(initial=0) + 1
        if start <= opening + 1:
            # Nothing before the learnt tokens singles the record out, so half of them must.
            start = (opening + end + 1) // 2
        if end - start >= FEWEST_TOKENS:
            asked[row, places[max(start, end - MOST_TOKENS) : end]] = True
    return asked


def _texts(records: Records) -> Iterator[tuple[list[int], Ints]]:
    """Each record's tokens up to the last that has a loss, without padding, and their positions."""
    labels = records.labels.numpy()
    masks = records.fields[MASK].numpy() if MASK in records.fields else np.ones_like(labels)
    for tokens, learnt, mask in zip(records.stored.numpy(), labels != IGNORED, masks, strict=True):
        places = np.flatnonzero(mask[: np.flatnonzero(learnt).max(initial=0) + 1])
        yield tokens[places].tolist(), places


def _common(tokens: list[int], others: Sequence[list[int]]) -> int:
    """How many of its first tokens are common among the `others`."""
    shared = sorted(sum(takewhile(bool, map(eq, tokens, each))) for each in others)
    return shared[int((1 - _COMMON) * (len(shared) - 1))] if shared else 0
