"""Texts, instructions and chats, as the tokens of a model from the hub."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import loading, padding_token
from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.encoders import chats
from cia_cli.data.encoders.chats import Chat, Spans
from cia_cli.data.encoders.token_rows import IDS, Row, padded
from cia_cli.data.table import Table, is_chat
from cia_cli.schema.profile import TextFormat


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    columns: Sequence[str]
    most: int
    generates: bool
    """Whether the model learns to write the text. Otherwise two columns are a pair of texts."""
    answer: str | None = None
    format: TextFormat | None = None
    """That of the user's trainer. None is how cia itself trains."""
    context: int | None = None
    """The most tokens that the model has positions for."""

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        """With `labels`, where the model generates."""
        return padded(self.rows(table), self.width, padding_token(self.tokenizer))

    @property
    def width(self) -> int:
        # Trainers of language models pay no heed to the tokenizer's limit.
        heeded = not (self.format and self.generates)
        return int(min(self.most, self.tokenizer.model_max_length)) if heeded else self.most

    def rows(self, table: Table) -> list[Row]:
        width = min(self.width, self.context or self.width)
        if self.generates:
            return [_cut(row, width, self.format is None) for row in self._to_write(table)]
        texts = [chats.texts_in(table, name) for name in self.columns]
        texts = texts if len(texts) == 2 else [_joined(texts)]
        found = self.tokenizer(
            *texts, truncation=True, max_length=width, return_attention_mask=True
        )
        each_text = zip(*found.values(), strict=True)
        return [_cut(dict(zip(found, row, strict=True)), width, False) for row in each_text]

    def has_turns(self, table: Table) -> bool:
        """Whether a record is a chat, or a prompt with its answer."""
        return bool(self.answer) or is_chat(table.column(self.columns[0]).type)

    def settled(self, table: Table) -> TextFormat:
        """The format, with what TRL does by default for all that it leaves open."""
        given, tokenizer = self.format or TextFormat(), self.tokenizer
        layout: Any = "template" if tokenizer.chat_template else "lines"
        as_strings = not is_chat(table.column(self.columns[0]).type)
        if self.format and as_strings and self.answer in (None, "completion"):
            layout = "joined"
        layout = given.layout or layout
        if layout == "template" and not tokenizer.chat_template:
            raise InputError(
                "data.format.layout is 'template', and the tokenizer has no chat template.",
                "Save the trainer's tokenizer into the model's folder, or choose another layout.",
            )
        usual = TextFormat(
            layout=layout,
            loss="answers" if self.answer or not self.format else "all",
            start=layout != "template" and bool(_opening(tokenizer)),
            end=layout != "template",
        )
        return usual.model_copy(update=given.model_dump(exclude_none=True))

    def _to_write(self, table: Table) -> Iterator[Row]:
        """The tokens of each record, with a label for those that the model learns to write."""
        tokenizer, style = self.tokenizer, self.settled(table)
        texts, spans = zip(*self._written(table, style), strict=True)
        # A chat template writes the special tokens itself.
        special = not (self.format or (style.layout == "template" and spans[0] is not None))
        with loading(f"the tokens of {table.where}", "Save a fast tokenizer, as tokenizer.json."):
            found = tokenizer(list(texts), add_special_tokens=special, return_offsets_mapping=True)
            rows = zip(found.input_ids, found.offset_mapping, spans, strict=True)
        opening = _opening(tokenizer) or [
            each for each in [tokenizer.bos_token_id] if each is not None
        ]
        for tokens, offsets, learnt in rows:
            whole = not learnt or style.loss == "all"
            counts = [whole or any(a < end <= b for a, b in learnt) for _, end in offsets]
            labels = [t if each else IGNORED for t, each in zip(tokens, counts, strict=True)]
            if self.format and style.start and tokens[: len(opening)] != opening:
                tokens, labels = opening + tokens, [IGNORED] * len(opening) + labels
            # The first token is given, so a text needs two to have a loss.
            filler = [tokenizer.eos_token_id or 0] * (2 - len(tokens))
            tokens, labels = tokens + filler, labels + filler
            if {*labels[1:]} == {IGNORED} and self.format:
                labels = tokens  # An empty answer with no end token.
            yield {IDS: tokens, MASK: [1] * len(tokens), "labels": labels}

    def _written(self, table: Table, style: TextFormat) -> Iterator[tuple[str, Spans | None]]:
        """A plain text has no spans, since all of it is learnt."""
        end = self.tokenizer.eos_token if style.end else None
        if not self.has_turns(table):
            for text in joined_texts(table, self.columns):
                yield text.removesuffix(end) + end if end and self.format else text, None
            return
        remedy = "Give roles that the model's template takes, or drop that record."
        for row, chat in enumerate(self._chats(table, style)):
            where = f"{row} of {table.where} (counting from 0)"
            after = end or "\n" * (len(chat.messages) > 2 or not self.format)
            with loading(f"the chat template on record {where}", remedy):
                text, spans = chat.written(str(style.layout), self.tokenizer, after)
            if not (spans or self.format):
                raise InputError(
                    f"Record {where} has no answer to learn.",
                    "Give it a message with the role assistant, or drop it.",
                )
            # An answer may bring its own end token.
            doubled = self.format and end and text.endswith(2 * end)
            yield text.removesuffix(after) if doubled else text, spans

    def _chats(self, table: Table, style: TextFormat) -> list[Chat]:
        whole = self.format is not None
        if is_chat(table.column(self.columns[0]).type):
            prompts = chats.messages_in(table, self.columns[0], whole)
        else:
            cells = [chats.texts_in(table, name) for name in self.columns]
            texts = map(chats.alpaca_prompt, *cells) if style.layout == "alpaca" else _joined(cells)
            prompts = [[{"role": "user", "content": text}] for text in texts]
        answers: list[list[chats.Message]] = [[]] * len(table)
        if self.answer and is_chat(table.column(self.answer, "--answer").type):
            answers = chats.messages_in(table, self.answer, whole)
        elif self.answer:
            said = chats.texts_in(table, self.answer)
            answers = [[{"role": "assistant", "content": text}] for text in said]
        options = chats.template_options(table) if whole else [{}] * len(table)
        each = zip(prompts, answers, options, strict=True)
        return [Chat([*p, *a], len(p) if a and whole else 0, more) for p, a, more in each]


def _opening(tokenizer: Any) -> list[int]:
    """The tokens that it puts before a text by itself."""
    tokens, bare = (tokenizer("a", add_special_tokens=each).input_ids for each in (True, False))
    places = (n for n in range(len(tokens)) if tokens[n : n + len(bare)] == bare)
    return list(tokens[: next(places, 0)])


def joined_texts(table: Table, columns: Sequence[str]) -> list[str]:
    return _joined([chats.texts_in(table, name) for name in columns])


def _joined(columns: list[list[str]]) -> list[str]:
    return ["\n\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]


def _cut(row: Row, width: int, keep_answer: bool) -> Row:
    """Trainers cut off the end. To keep half the room for the answer, a prompt loses its start.

    That is also done where the answer would be lost whole.
    """
    labels = row.get("labels", [0])
    first = next((place for place, label in enumerate(labels) if label != IGNORED), 0)
    start = max(min(first - width // 2, len(labels) - width), 0) * (keep_answer or first >= width)
    return {name: values[start : start + width] for name, values in row.items()}
