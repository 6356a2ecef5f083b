"""Reads chats from a table, and writes a chat or an instruction as one text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pyarrow as pa

from cia_cli.data.readers.text_files import AS_JSON
from cia_cli.data.table import Table

Message = dict[str, Any]
Spans = list[tuple[int, int]]
"""The stretches of a text that the model learns to write, in characters."""

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_BETWEEN = {"joined": "", "spaced": " ", "lines": "\n", "paragraphs": "\n\n"}
_READS_PARTS = re.compile(r"""\.text\b|\[["']text["']\]""")
_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{}\n\n{}### Response:\n"
)
_WITH_INPUT = ", paired with an input that provides further context"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    first_answer: int = 0
    """The turns before this one are a prompt, even the assistant's."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments of the chat template, such as the tools."""

    def written(self, layout: str, tokenizer: Any, end: str) -> tuple[str, Spans]:
        """Its text, and where the answers are. Without a template, `end` follows each answer."""
        turns = list(self.messages)
        if layout != "template" or not _READS_PARTS.search(str(tokenizer.chat_template)):
            turns = [each | {"content": _flat(each["content"])} for each in turns]

        def text(count: int, prompted: bool = False) -> str:
            if count and layout == "template":
                options = self.options | {"tokenize": False, "add_generation_prompt": prompted}
                return str(tokenizer.apply_chat_template(turns[:count], **options))
            ends = {"assistant": end}
            between = _BETWEEN.get(layout, "")
            return "".join(_plain(t) + ends.get(t["role"], between) for t in turns[:count])

        whole, spans = text(len(turns)), []
        for place in range(self.first_answer, len(turns)):
            if turns[place]["role"] == "assistant":
                # Some templates write a turn differently once it is no longer the last.
                start, stop = (_shared(whole, t) for t in (text(place, True), text(place + 1)))
                spans.append((start, max(stop, start + len(_flat(turns[place]["content"])))))
        return whole, spans


def alpaca_prompt(instruction: str, *further: str) -> str:
    given = "\n\n".join(filter(None, further))
    return _ALPACA.format(given and _WITH_INPUT, instruction, given and f"### Input:\n{given}\n\n")


def messages_in(table: Table, column: str, whole: bool) -> list[list[Message]]:
    """As OpenAI's files have them, or ShareGPT's. `whole` keeps tool calls and other keys."""
    cells = table.filled(column)
    as_json = cells.type.value_type == AS_JSON

    def message(cell: Any) -> Message:
        given = json.loads(cell["json"]) if as_json else _without_gaps(cell or {})
        who, what = ("from", "value") if "from" in given else ("role", "content")
        if who not in given or not (as_json or cells.type.value_type.get_field_index(what) >= 0):
            problem = f"has a message with the keys {', '.join(given)}"
            raise table.fault(column, problem, "Give each a role and a content.")
        role, content = str(given.pop(who)).casefold(), given.pop(what, None)
        if not isinstance(content, list):
            content = str(content if whole and content is not None else content or "")
        return {"role": _ROLES.get(role, role), "content": content} | (given if whole else {})

    return [list(map(message, chat)) for chat in cells.to_pylist()]


def template_options(table: Table) -> list[dict[str, Any]]:
    """For each record, from the columns that TRL hands to the template."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in (name for name in TEMPLATE_COLUMNS if name in table.names):
        for row, cell in zip(rows, table.column(name).to_pylist(), strict=True):
            try:
                value = json.loads(cell) if cell and isinstance(cell, str) else _without_gaps(cell)
                row |= {"tools": value or None} if name == "tools" else value or {}
            except (ValueError, TypeError) as error:
                raise table.fault(name, "is not as TRL takes it", "Write it as JSON.") from error
    return rows


def texts_in(table: Table, column: str) -> list[str]:
    cells = table.column(column)
    if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        remedy = "Name a column of text with --input. Tokens go in a column named input_ids."
        raise table.fault(column, f"holds {cells.type}, and not text", remedy)
    return [text or "" for text in cells.cast(pa.large_string()).to_pylist()]


def _without_gaps(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _without_gaps(each) for key, each in value.items() if each is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _flat(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    return "".join(str(p.get("text") or "" if isinstance(p, dict) else p) for p in content)


def _plain(turn: Message) -> str:
    calls = turn.get("tool_calls")
    return _flat(turn["content"]) + (json.dumps(calls, default=str) if calls else "")


def _shared(text: str, other: str) -> int:
    """The length of their common start."""
    if text.startswith(other):
        return len(other)
    return sum(takewhile(bool, map(str.__eq__, text, other)))
