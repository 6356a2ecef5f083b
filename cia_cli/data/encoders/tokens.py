"""Texts, instructions and chats, as the tokens of a model from the hub."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub, loading, padding_token
from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.guards import require_bytes
from cia_cli.data.table import Table, is_chat

Message = dict[str, str]
Spans = list[tuple[int, int]]
"""The stretches of a text that the model learns to write, in characters."""

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Tokens:
    model: str
    columns: Sequence[str]
    most: int
    generates: bool
    """Whether the model learns to write the text. Otherwise two columns are a pair of texts."""
    answer: str | None = None

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        """With `labels`, where the model generates."""
        tokenizer = from_hub("AutoTokenizer", self.model)
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            # Given a folder without its files, transformers makes one that knows no word.
            raise InputError(f"{self.model} has no tokenizer.", "Save it into the model's folder.")
        width = int(min(self.most, tokenizer.model_max_length))
        require_bytes(len(table) * width * 3 * 8, f"{len(table):,} texts of {width:,} tokens")
        if self.generates:
            rows = [_cut(row, width) for row in self._to_write(table, tokenizer)]
        else:
            texts = [_texts(table, name) for name in self.columns]
            texts = texts if len(texts) == 2 else [_joined(texts)]
            found = tokenizer(*texts, truncation=True, max_length=width, return_attention_mask=True)
            each_text = zip(*found.values(), strict=True)
            rows = [_cut(dict(zip(found, row, strict=True)), width) for row in each_text]
        blanks = {"input_ids": padding_token(self.model), "labels": IGNORED}
        arrays = {name: np.full((len(rows), width), blanks.get(name, 0)) for name in rows[0]}
        for place, row in enumerate(rows):
            for name, values in row.items():
                arrays[name][place, : len(values)] = values
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _to_write(self, table: Table, tokenizer: Any) -> Iterator[dict[str, list[int]]]:
        """The tokens of each record, with a label for those that the model learns to write."""
        texts, spans = zip(*self._written(table, tokenizer), strict=True)
        # A chat template writes the special tokens itself.
        as_chat = tokenizer.chat_template and spans[0] is not None
        found = tokenizer(list(texts), add_special_tokens=not as_chat, return_offsets_mapping=True)
        rows = zip(found.input_ids, found.offset_mapping, spans, strict=True)
        for tokens, offsets, learnt in rows:
            ends = (end for _, end in offsets)
            counts = [learnt is None or any(a < end <= b for a, b in learnt) for end in ends]
            labels = [t if each else IGNORED for t, each in zip(tokens, counts, strict=True)]
            # The first token is given, so a text needs two to have a loss.
            filler = [tokenizer.eos_token_id or 0] * (2 - len(tokens))
            tokens, labels = tokens + filler, labels + filler
            yield {"input_ids": tokens, MASK: [1] * len(tokens), "labels": labels}

    def _written(self, table: Table, tokenizer: Any) -> Sequence[tuple[str, Spans | None]]:
        """A plain text has no spans, since all of it is learnt."""
        if is_chat(table.column(self.columns[0]).type):
            chats = _chats(table, self.columns[0])
        else:
            prompts = _joined([_texts(table, name) for name in self.columns])
            if not self.answer:
                return [(text, None) for text in prompts]
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        if self.answer:
            pairs = zip(chats, _answers(table, self.answer), strict=True)
            chats = [[*chat, *answer] for chat, answer in pairs]
        with loading(f"the chats of {table.where}", "Give roles that the model's template takes."):
            written = [_rendered(chat, tokenizer) for chat in chats]
        for row, (_, spans) in enumerate(written):
            if not spans:
                raise InputError(
                    f"Record {row} of {table.where} (counting from 0) has no answer to learn.",
                    "Give it a message with the role assistant, or drop it.",
                )
        return written


def _texts(table: Table, column: str) -> list[str]:
    cells = table.column(column)
    if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        remedy = "Name a column of text with --input. For tokens of your own, use --preprocess."
        raise table.fault(column, f"holds {cells.type}, and not text", remedy)
    return [text or "" for text in cells.cast(pa.large_string()).to_pylist()]


def _joined(columns: list[list[str]]) -> list[str]:
    return ["\n\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]


def _answers(table: Table, column: str) -> list[list[Message]]:
    if is_chat(table.column(column, "--answer").type):
        return _chats(table, column)
    return [[{"role": "assistant", "content": text}] for text in _texts(table, column)]


def _chats(table: Table, column: str) -> list[list[Message]]:
    """As OpenAI's files have them, or as ShareGPT's."""
    cells = table.filled(column)
    keys = {field.name: field.type for field in cells.type.value_type}
    who, what = ("from", "value") if "from" in keys else ("role", "content")
    if not {who, what} <= keys.keys() or pa.types.is_nested(keys[what]):
        problem = f"has messages that are {cells.type.value_type}"
        raise table.fault(column, problem, "Give each a role and a content, both text.")
    return [
        [{"role": _role(each[who]), "content": str(each[what] or "")} for each in chat]
        for chat in cells.to_pylist()
    ]


def _role(name: object) -> str:
    return _ROLES.get(plain := str(name).casefold(), plain)


def _rendered(chat: list[Message], tokenizer: Any) -> tuple[str, Spans]:
    def text(count: int, prompted: bool = False) -> str:
        if not (count and tokenizer.chat_template):
            ends = {"assistant": tokenizer.eos_token or "\n"}
            return "".join(each["content"] + ends.get(each["role"], "\n") for each in chat[:count])
        template = tokenizer.apply_chat_template
        return str(template(chat[:count], tokenize=False, add_generation_prompt=prompted))

    whole, spans = text(len(chat)), []
    for place in (n for n, message in enumerate(chat) if message["role"] == "assistant"):
        # Some templates write a turn differently once it is no longer the last.
        start, end = (_shared(whole, t) for t in (text(place, True), text(place + 1)))
        spans.append((start, max(end, start + len(chat[place]["content"]))))
    return whole, spans


def _shared(text: str, other: str) -> int:
    """The length of their common start."""
    if text.startswith(other):
        return len(other)
    return sum(takewhile(bool, map(str.__eq__, text, other)))


def _cut(row: dict[str, list[int]], width: int) -> dict[str, list[int]]:
    """A long prompt loses its start, so that half the room is left for the answer."""
    labels = row.get("labels", [0])
    first = next((place for place, label in enumerate(labels) if label != IGNORED), 0)
    start = max(min(first - width // 2, len(labels) - width), 0)
    return {name: values[start : start + width] for name, values in row.items()}
