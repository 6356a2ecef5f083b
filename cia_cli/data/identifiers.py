"""Columns that number the rows or the people. A model could learn them only by heart."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.data.encoders.text import is_string

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#")
_THING = (
    "(patient|pat|subject|person|participant|respondent|user|customer|client|member|employee"
    "|student|passenger|account|record|row|case|sample|encounter|visit|order|serial|sr|sl|s)"
)
_ID = "(id|uid|uuid|guid|identifier|mrn|ssn)"
_NUMBER = "(no|nr|nbr|num|number|#)"
# Against a name's words in lower case, so that lipid and paid are none.
_SAVED_INDEX = re.compile(r"unnamed( \d+)+|(index )?level \d+")
_IDENTIFIER = re.compile(
    rf"(.+ )?{_ID}( {_NUMBER})?|id .+|{_THING} ?({_ID}|{_NUMBER}|key|code( {_NUMBER})?)"
    rf"|index|idx|row|rownames|{_NUMBER}"
)
_MOST_KINDS = 20


def identifiers(columns: dict[str, pa.ChunkedArray]) -> list[str]:
    """By name, or as the first of several columns if it counts the rows."""
    found = [name for name, cells in columns.items() if _is_named_one(name, cells)]
    others = [name for name in columns if name not in found]
    counting = len(others) > 1 and others[0] == next(iter(columns))
    return others[:1] + found if counting and _counts_rows(columns[others[0]]) else found


def _is_named_one(name: str, cells: pa.ChunkedArray) -> bool:
    """A ward_id with a few values is a category."""
    words = " ".join(_WORDS.findall(name)).lower()
    if not (is_string(cells.type) or _are_whole(cells)):
        return False
    if _SAVED_INDEX.fullmatch(words):
        return words.startswith(("unnamed", "index")) or _are_many(cells)
    return bool(_IDENTIFIER.fullmatch(words)) and _are_many(cells)


def _are_many(cells: pa.ChunkedArray) -> bool:
    return bool(pc.count_distinct(cells).as_py() > min(len(cells) / 2, _MOST_KINDS))


def _are_whole(cells: pa.ChunkedArray) -> bool:
    """pandas stores whole numbers with gaps as floats."""
    if pa.types.is_floating(cells.type):
        return bool(pc.all(pc.equal(pc.floor(cells), cells).filter(pc.is_finite(cells))).as_py())
    return bool(pa.types.is_integer(cells.type))


def _counts_rows(cells: pa.ChunkedArray) -> bool:
    if not _are_whole(cells) or len(cells) <= _MOST_KINDS:
        return False
    values = np.sort(cells.to_numpy())
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())
