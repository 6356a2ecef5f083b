"""A column of text, as the numbers of its words."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.arrays import Flags
from cia_cli.data.guards import require_memory
from cia_cli.data.table import Table, is_string
from cia_cli.schema.profile import DataOptions

PADDING, UNKNOWN = 0, 1
_WORD = re.compile(r"\w+(?:['\u2019]\w+)*")
FEWEST_WORDS = 3


def is_prose(column: pa.ChunkedArray, fewest_words: int) -> bool:
    """Several words to a cell, and seldom the same. A category can have either, not both."""
    if not is_string(column.type):
        return False
    words = pc.mean(pc.count_substring_regex(column, r"\S+")).as_py() or 0
    return bool(words >= fewest_words and pc.count_distinct(column).as_py() > len(column) / 10)


@dataclass(frozen=True)
class Text:
    column: str
    options: DataOptions
    words: tuple[str, ...]
    """The vocabulary, by number. It is taken to be public."""
    length: int

    @classmethod
    def fit(cls, table: Table, column: str, options: DataOptions) -> "Text":
        texts = _split(table, column, options)
        if not (counts := Counter(word for text in texts for word in text)):
            raise table.fault(column, "holds no words", "Name the column of text with --input.")
        commonest = sorted(counts, key=lambda word: (-counts[word], word))[: options.vocabulary]
        return cls(column, options, ("(padding)", "(unknown)", *commonest), max(map(len, texts)))

    def __call__(self, table: Table) -> torch.Tensor:
        numbers = {word: number for number, word in enumerate(self.words)}
        size, what = 8 * len(table) * self.length, f"{len(table):,} texts of {self.length:,} words"
        require_memory(size, what, "Use fewer rows, or lower data.max_words.")
        tokens = np.full((len(table), self.length), PADDING, dtype=np.int64)
        for row, text in enumerate(_split(table, self.column, self.options)):
            known = [numbers.get(word, UNKNOWN) for word in text[: self.length]] or [UNKNOWN]
            tokens[row, : len(known)] = known
        return torch.from_numpy(tokens)

    def repeats(self, table: Table) -> Flags:
        """The rows whose words an earlier row has too, whatever the size of the vocabulary."""
        first: dict[tuple[str, ...], int] = {}
        texts = enumerate(_split(table, self.column, self.options))
        return np.array([first.setdefault(tuple(text), row) != row for row, text in texts])


def _split(table: Table, column: str, options: DataOptions) -> list[list[str]]:
    removed = {word for each in options.remove_words for word in _WORD.findall(each.casefold())}
    texts = table.column(column).cast(pa.large_string()).to_pylist()
    split = (_WORD.findall((text or "").casefold()) for text in texts)
    return [[word for word in words if word not in removed][: options.max_words] for words in split]
