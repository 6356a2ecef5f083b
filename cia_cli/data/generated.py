"""Made-up messages in a made-up language, for trying the attacks on text."""

import random
from itertools import accumulate, product

import pyarrow as pa

_MESSAGES, _WORDS, _CUES = 4000, 3000, 12
_SHORTEST, _LONGEST = 4, 16


def generated_text() -> pa.Table:
    """Words follow Zipf's law. Some show the label, and others a topic that is unrelated to it."""
    # Python keeps the stream of `random()` from version to version, so stored runs find their data.
    rng = random.Random(0)
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    words = sorted(map("".join, product(syllables, repeat=2)), key=lambda _: rng.random())
    cues = [words[_WORDS + _CUES * n : _WORDS + _CUES * (n + 1)] for n in range(3)]
    weights = list(accumulate(1 / rank for rank in range(1, _WORDS + 1)))
    rows = []
    for _ in range(_MESSAGES):
        label, medical = int(rng.random() < 0.5), rng.random() < 0.3
        length = _SHORTEST + int(rng.random() * (_LONGEST - _SHORTEST))
        text = rng.choices(words[:_WORDS], cum_weights=weights, k=length)
        text += rng.choices(cues[label], k=2) + rng.choices(cues[2], k=medical)
        text.sort(key=lambda _: rng.random())
        rows.append({"text": " ".join(text), "label": label, "medical": medical})
    return pa.Table.from_pylist(rows)
