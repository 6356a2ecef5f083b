"""An encoder-decoder's records: the input's tokens and the answer's, in one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import Parts
from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.encoders.chats import texts_in
from cia_cli.data.encoders.token_rows import IDS, Row, TokenRows, lists_in, padded
from cia_cli.data.encoders.tokens import joined_texts
from cia_cli.data.table import Table


@dataclass(frozen=True)
class Answers:
    parts: Parts
    columns: Sequence[str]
    answer: str
    most: int
    """Of the input's tokens, and of the answer's."""

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        return padded(self.rows(table), 2 * self.most, self.parts.padding)

    def rows(self, table: Table) -> list[Row]:
        rows = []
        pairs = self._as_given(table) if [*self.columns] == [IDS] else self._of_texts(table)
        for place, (given, answer) in enumerate(zip(*pairs, strict=True)):
            while answer[-1:] == [IGNORED]:
                answer.pop()
            if not (given and answer and answer[0] != IGNORED):
                raise InputError(
                    f"Record {place} of {table.where} (counting from 0) has no input, or its "
                    "answer does not begin with a token to learn.",
                    "Fill it in or drop it. Labels are padded at their end.",
                )
            tokens = [*given, *(max(each, 0) for each in answer)]
            labels = [IGNORED] * len(given) + answer
            rows.append({IDS: tokens, MASK: [1] * len(tokens), "labels": labels})
        return rows

    def _of_texts(self, table: Table) -> tuple[list[list[int]], list[list[int]]]:
        tokenizer = self.parts.tokenizer()
        cut = {"truncation": True, "max_length": min(self.most, tokenizer.model_max_length)}
        given = tokenizer(joined_texts(table, self.columns), **cut)
        return given.input_ids, tokenizer(text_target=texts_in(table, self.answer), **cut).input_ids

    def _as_given(self, table: Table) -> tuple[list[list[int]], list[list[int]]]:
        rows = TokenRows(self.most, 0, generates=False).rows(table)
        answers = [each[: self.most] for each in lists_in(table, self.answer)]
        return [list(compress(row[IDS], row[MASK])) for row in rows], answers
