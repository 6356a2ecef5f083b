"""A tagger's records: words as tokens, and each word's tag on its first token."""

from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import loading, padding_token
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.data.encoders.token_rows import Row, padded
from cia_cli.data.encoding import Encoder
from cia_cli.data.guards import MAX_CLASSES
from cia_cli.data.labels import Labels
from cia_cli.data.table import Table, is_array, is_string
from cia_cli.schema.profile import DataOptions

_NO_TAG = str(IGNORED)


@dataclass(frozen=True)
class Words:
    tokenizer: Any
    column: str
    most: int

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        return padded(self.rows(table), self.most, padding_token(self.tokenizer))

    def rows(self, table: Table) -> list[Row]:
        found = self._tokens(_entries(table, self.column, "--input"))
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]

    def aligned(self, table: Table, tags: Sequence[list[int]]) -> list[list[int]]:
        """A tag for each token, from one for each word."""
        texts = _entries(table, self.column, "--input")
        found, rows = self._tokens(texts), []
        for place, (words, own) in enumerate(zip(texts, tags, strict=True)):
            if len(words) != len(own):
                raise InputError(
                    f"Record {place} of {table.where} (counting from 0) has {len(words)} words "
                    f"and {len(own)} tags.",
                    "Give one tag for each word, and name their columns with --input and --label.",
                )
            with loading(
                f"the words of {table.where}", "Save a fast tokenizer, as tokenizer.json."
            ):
                owners = found.word_ids(place)
            pairs = zip(owners, [None, *owners], strict=False)
            rows.append([IGNORED if word in (None, last) else own[word] for word, last in pairs])
        return rows

    def _tokens(self, texts: list[list[str]]) -> Any:
        cut = {"truncation": True, "max_length": min(self.most, self.tokenizer.model_max_length)}
        return self.tokenizer(texts, is_split_into_words=True, return_attention_mask=True, **cut)


@dataclass(frozen=True)
class Tags(Labels):
    """A cell lists names, or the places of the model's outputs."""

    encoder: Encoder
    """Unless it takes `Words`, there is a tag for each token already."""

    @classmethod
    def fit(cls, table: Table, options: DataOptions, encoder: Encoder, known: list[str]) -> "Tags":
        """`known` are the names in the model's config, which give the order if they suit."""
        used = {tag for row in _entries(table, options.label, "--label") for tag in row} - {_NO_TAG}
        names = options.classes or (known if used <= {*known} else sorted(used))
        if all(map(str.isdecimal, used)) and not options.classes:
            count = min(max(map(int, used), default=0), MAX_CLASSES) + 1
            names = list(map(str, range(count)))
        return cls(options.label, tuple(names), encoder)

    def __call__(self, table: Table) -> torch.Tensor:
        cells = _entries(table, self.column, "--label")
        used = sorted({tag for row in cells for tag in row} - {_NO_TAG})
        are_places = {*used} <= {*map(str, range(len(self.names)))} and not {*used} <= {*self.names}
        places = map(int, used) if are_places else self._places(table, used)
        place_of = dict(zip(used, places, strict=True)) | {_NO_TAG: IGNORED}
        rows = [[place_of[tag] for tag in row] for row in cells]
        rows = self.encoder.aligned(table, rows) if isinstance(self.encoder, Words) else rows
        records = Records.unlabelled(self.encoder(table))
        present, labels = records.fields.get(MASK), torch.full_like(records.stored, IGNORED).long()
        for place, row in enumerate(rows):
            labels[place, : len(row)] = torch.tensor(row[: labels.shape[1]])
            too_few = present is not None and present[place, len(row) :].any()
            if too_few or (labels[place] == IGNORED).all():
                raise InputError(
                    f"Record {place} of {table.where} (counting from 0) lacks tags.",
                    "Drop it, or give a tag for each word. Tokens need one each, or -100 for none.",
                )
        return labels if present is None else labels.where(present != 0, IGNORED)


def _entries(table: Table, column: str, flag: str) -> list[list[str]]:
    """Of lists, of lists that were printed into a CSV file, or of text with spaces between them."""
    cells = table.filled(column, flag)
    if not (is_array(cells.type) or is_string(cells.type)):
        remedy = f"Name a column of lists with {flag}."
        raise table.fault(column, f"holds {cells.type}, and no entry for each word", remedy)
    return [list(map(str, _split(c) if isinstance(c, str) else c)) for c in cells.to_pylist()]


def _split(cell: str) -> list[object]:
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(literal_eval(cell))
    return list(cell.split())
