"""Brings the user's non-members into the very form in which a trainer fed the members.

Any difference of form would pass for a leak, or hide one. So a text is encoded only in a way that
gives the members' own tokens from the members' own texts.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.base.hub import Parts
from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.attached import read_side
from cia_cli.data.encoders.token_rows import IDS, TOKEN_COLUMNS, Row, TokenRows
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.fitting import options_for_table
from cia_cli.data.table import Table, is_array, is_string
from cia_cli.runs.fed_rows import LABELS, PIXELS, RECORDS, write_rows
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import Profile, TextFormat, with_data
from cia_cli.tasks.catalogue import task_named

_TRIED = 100
_LAYOUTS = get_args(get_args(TextFormat.model_fields["layout"].annotation)[0])
# What nearly all of one side has, and most of the other lacks, is no matter of chance.
_NEARLY_ALL, _MOST = 0.9, 0.5
_REMEDY = (
    "Prepare them with your training's own code, and give a Parquet file with the columns {}. "
    "Or give them to the trainer as its eval_dataset."
)


def like_members(run: Run, members: Table, profile: Profile) -> Path:
    """Writes `--non-members` in that form, into the run if it can, and gives the file."""
    fed = [name for name in members.names if name in (IDS, PIXELS, *TOKEN_COLUMNS)]
    source, remedy = str(profile.records.non_members), _REMEDY.format(", ".join(fed))
    if Path(source).resolve().parent == (run.folder / RECORDS).resolve():
        return Path(source).resolve()
    plain = with_data(profile, inputs=[], answer=None, label="label", format=TextFormat())
    texts = [name for name in members.names if is_string(members.column(name).type)]
    others = read_side(source, "--non-members", with_data(plain, inputs=texts, preprocess=None))
    parts, causal = Parts(profile.model.name, profile.model.saved), profile.task == "language-model"
    columns = {n: others.arrow[n] for n in others.names if n in members.names and n not in fed}
    if PIXELS in members.names and PIXELS in others.names:
        columns[PIXELS] = others.arrow[PIXELS]
    elif IDS in members.names and (rows := _rows(members, others, plain, parts)):
        _require_same_form(members.select(fed).arrow.to_pylist(), rows, causal, remedy)
        columns |= {name: pa.array([row[name] for row in rows]) for name in fed if name in rows[0]}
    if LABELS in fed and not causal:
        columns |= _labels(others, parts)
    if not {*fed} <= {*columns}:
        raise InputError(
            f"The records of {others.where} cannot be encoded just as the members were. A "
            "difference between the two would pass for a leak, or hide one.",
            remedy,
        )
    folder = run.folder / RECORDS if run.is_writable else run.cache.folder
    path = folder.resolve() / f"given-{digest(Path(source).name)[:8]}.parquet"
    write_rows(path, pa.table(columns))
    return path


def _rows(members: Table, others: Table, profile: Profile, parts: Parts) -> list[Row]:
    """Empty if no way is known to encode them as the members."""
    causal, lengths = profile.task == "language-model", pc.list_value_length(members.column(IDS))
    width = pc.max(lengths).as_py()
    tokens = TokenRows(width, 0, causal)
    if IDS in others.names:
        # Cutting would take the end token from a classifier's text, which a trainer keeps.
        return _as_fed((tokens if causal else replace(tokens, most=2**31)).rows(others), causal)
    # The longest shows how the trainer cut a text.
    tried = np.union1d(np.arange(min(len(members), _TRIED)), [np.argmax(lengths)])
    sample = replace(members, arrow=members.arrow.take(tried))
    wanted = tokens.rows(sample)
    for encode in _encoders(sample, others, profile, parts, width):
        with suppress(InputError):
            made = _as_fed(encode(sample), causal)
            if all(a.items() >= b.items() for a, b in zip(made, wanted, strict=True)):
                break
    else:
        return []
    return _as_fed(encode(others), causal)


def _encoders(
    members: Table, others: Table, profile: Profile, parts: Parts, width: int
) -> Iterator[Callable[[Table], list[Row]]]:
    shared = [name for name in members.names if name in others.names and name != LABELS]
    texts = [name for name in shared if is_string(members.column(name).type)]
    if not shared:
        return
    tokenizer, causal = parts.tokenizer(), profile.task == "language-model"
    readings: list[tuple[list[str], str | None]] = [([name], None) for name in texts]
    if not causal:
        readings += [([first, second], None) for first, second in product(texts, repeat=2)]
        yield from (Tokens(tokenizer, columns, width, False).rows for columns, _ in readings)
        return
    with suppress(InputError):
        found = options_for_table(members.select(shared), profile, task_named(profile.task))
        readings.insert(0, (found.inputs, found.answer))
    for columns, answer in readings:
        encoder = Tokens(tokenizer, columns, width, True, answer)
        layouts = _LAYOUTS if encoder.has_turns(members) else ["joined"]
        losses: list[Any] = ["all", "answers"]
        # A trainer may have written its end token into the members' texts, so that comes first.
        for layout, loss, start, end in product(layouts, losses, *[(True, False)] * 2):
            style = TextFormat(layout=layout, loss=loss, start=start, end=end)
            yield replace(encoder, format=style).rows


def _as_fed(rows: list[Row], causal: bool) -> list[Row]:
    """As the callback stores them: nothing predicts a text's first token."""
    return [row | {LABELS: [IGNORED, *row[LABELS][1:]]} for row in rows] if causal else rows


def _labels(others: Table, parts: Parts) -> dict[str, Any]:
    name = next((each for each in (LABELS, "label") if each in others.names), None)
    if name is None:
        return {}
    if is_string((cells := others.filled(name, "--label")).type):
        places = parts.load("AutoConfig").label2id or {}
        known = {*cells.to_pylist()} <= places.keys()
        return {LABELS: pa.array([places[each] for each in cells.to_pylist()])} if known else {}
    if is_array(cells.type) and IDS in others.names and parts.load("AutoConfig").is_encoder_decoder:
        cells = pa.array([[t for t in row if t != IGNORED] for row in cells.to_pylist()])
    return {LABELS: cells}


def _require_same_form(members: list[Row], others: list[Row], causal: bool, remedy: str) -> None:
    """Tokens that the user made may lack a trainer's first or last token, or its mask."""
    width = max(len(row[IDS]) for row in members)
    traits: dict[str, Callable[[Row], object]] = {
        "first token": lambda row: row[IDS][0],
        # A text that was cut has no last token to compare.
        "last token": lambda row: row[IDS][-1] if len(row[IDS]) < width else None,
        "padding": lambda row: row[MASK][0],
        "tokens with a label": lambda row: IGNORED in row[LABELS][1:] if causal else None,
    }
    for name, trait in traits.items():
        sides = [Counter(v for v in map(trait, s) if v is not None) for s in (members, others)]
        for one, other in (sides, sides[::-1]) if min(s.total() for s in sides) >= 10 else ():
            ((value, count),) = one.most_common(1)
            if count >= _NEARLY_ALL * one.total() and other[value] < _MOST * other.total():
                raise InputError(
                    f"--non-members differ from the members in their {name}. That would pass for "
                    "a leak, or hide one.",
                    remedy,
                )
