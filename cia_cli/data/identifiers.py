"""Columns that number the rows or the people. A model could learn them only by heart."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.data.encoders.features import is_measure
from cia_cli.data.table import is_string

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#")
_THING = (
    "(patient|pat|subject|person|participant|respondent|user|customer|client|member|employee"
    "|student|passenger|account|record|row|case|sample|encounter|visit|order|serial|sr|sl|s)"
)
_ID = "(id|uid|uuid|guid|identifier|mrn|ssn)"
_NUMBER = "(no|nr|nbr|num|number|#)"
# Against a name's words in lower case, so that lipid and paid are none.
_SAVED_INDEX = re.compile(r"unnamed( \d+)+|(index )?level \d+")
_ROW_NUMBER = re.compile(rf"index|idx|row|rownames|{_NUMBER}")
_IDENTIFIER = re.compile(
    rf"(.+ )?{_ID}( {_NUMBER})?|id .+|{_THING} ?({_ID}|{_NUMBER}|key|code( {_NUMBER})?)"
    rf"|{_ROW_NUMBER.pattern}"
)
MOST_KINDS = 20
"""A column with no more values than this holds categories."""

_WHO = (
    "(patient|pat|pt|subject|subj|person|participant|respondent|individual|user|customer|employee"
    "|student|pupil|author|writer|speaker|household|donor|owner|driver|player|volunteer|reviewer)s?"
)
_CALLED = f"({_ID}|{_NUMBER}|key|code|name|hash|ref|idx|index)"
_PERSON = re.compile(
    rf"({_CALLED} )?{_WHO}|(.+ )?{_WHO} ?{_CALLED}( {_CALLED})?|(.+ )?(mrn|ssn|e ?mail)( .+)?"
    rf"|(member|family|child|hh|nhs) ?{_CALLED}|hospital {_NUMBER}|usubjid|pid|screen name"
)
_OCCASION = re.compile(r"(visit|encounter|admission|stay|study|session|case|account)(id|uid)?")
_CATEGORY = re.compile(
    r"\b(ward|site|hospital|clinic|cent(er|re)|department|dept|store|branch|school|country|state"
    r"|region|county|district|city|town|zip|post(al)?|area|location|age|date|time|timestamp|day"
    r"|week|month|year|type|category|class|label|status|source|disposition|diagnosis|diag|icd"
    r"|drug|procedure|product|item|sku|flight|version|price|amount)(code|id)?\b"
)
# Letters with a number of three digits, a hash or UUID, or an email address.
_CODE = r"(?i)^\s*(\S*\pL\S*\d{3}\S*|[\da-f-]*[a-f][\da-f-]{7,}|\S+@\S+)\s*$"
_WORD_OR_NAME = r"^\s*(\S+|\p{Lu}\S*( \p{Lu}\S*){1,2})\s*$"
_MOST_WORDS, _MOST_BYTES, _SAMPLE = 4, 64, 1000


class Sign(IntEnum):
    """What shows that a column is an identifier, from the surest sign to none."""

    PERSON = 0
    """Its name is that of a person, such as patient or user_id."""
    NAME = 1
    """Its name is that of some identifier, such as study_uid."""
    CODES = 2
    """It holds codes such as P0012."""
    NONE = 3
    """Nothing speaks against it, and only the likeness of its rows can tell."""


def sign_of(name: str, parts: Sequence[pa.ChunkedArray]) -> Sign | None:
    """Judges a column by its cells in each part of the data. None means that it names nobody."""
    parts = [cells for cells in parts if cells.null_count < len(cells)]
    if not parts or not all(map(_could_be_names, parts)):
        return None
    words = _words(name)
    if _PERSON.fullmatch(words):
        return Sign.PERSON
    if _CATEGORY.search(words):
        return None
    if _IDENTIFIER.fullmatch(words) or _OCCASION.fullmatch(words):
        # Each file may number its own rows, and row 7 of one is not row 7 of the other.
        counts_rows = _ROW_NUMBER.fullmatch(words) or all(map(_numbers_rows, parts))
        return Sign.NONE if counts_rows else Sign.NAME
    if not (texts := [cells for cells in parts if is_string(cells.type)]):
        return Sign.NONE
    values = pc.unique(texts[0]).drop_null().sort()
    sample = pa.chunked_array([values[:: len(values) // _SAMPLE + 1]])
    if is_measure(sample, encoding=3) or not _mostly(sample, _WORD_OR_NAME):
        return None
    return Sign.CODES if _mostly(sample, _CODE) else Sign.NONE


def identifiers(columns: dict[str, pa.ChunkedArray]) -> list[str]:
    """By name, or as the first of several columns if it counts the rows."""
    found = [name for name, cells in columns.items() if _is_named_one(name, cells)]
    others = [name for name in columns if name not in found]
    counting = len(others) > 1 and others[0] == next(iter(columns))
    return others[:1] + found if counting and _counts_rows(columns[others[0]]) else found


def _is_named_one(name: str, cells: pa.ChunkedArray) -> bool:
    """A ward_id with a few values is a category."""
    words = _words(name)
    if not (is_string(cells.type) or _are_whole(cells)):
        return False
    if _SAVED_INDEX.fullmatch(words):
        return words.startswith(("unnamed", "index")) or _are_many(cells)
    return bool(_IDENTIFIER.fullmatch(words)) and _are_many(cells)


def _words(name: str) -> str:
    return " ".join(_WORDS.findall(name)).lower()


def _could_be_names(cells: pa.ChunkedArray) -> bool:
    """Whole numbers, a few words or a few bytes can name someone. Prose and pictures cannot."""
    kind = cells.type
    if is_string(kind):
        return bool(pc.mean(pc.count_substring_regex(cells, r"\S+")).as_py() <= _MOST_WORDS)
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return bool(pc.max(pc.binary_length(cells)).as_py() <= _MOST_BYTES)
    return _are_whole(cells) or kind == pa.uuid() or (pa.types.is_decimal(kind) and not kind.scale)


def _mostly(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.mean(pc.match_substring_regex(cells, pattern)).as_py() > 0.5)


def _numbers_rows(cells: pa.ChunkedArray) -> bool:
    """Whether it counts the rows. Some may have been dropped since, and it may start again."""
    if not _are_whole(cells) or cells.null_count or pc.min(cells).as_py() < 0:
        return False
    values = cells.to_numpy()
    if len(np.unique(values)) == len(values):
        return bool(values.max() <= 1.25 * len(values))
    return bool(values.min() < MOST_KINDS and (values[1:] > values[:-1]).mean() > 0.95)


def _are_many(cells: pa.ChunkedArray) -> bool:
    return bool(pc.count_distinct(cells).as_py() > min(len(cells) / 2, MOST_KINDS))


def _are_whole(cells: pa.ChunkedArray) -> bool:
    """pandas stores whole numbers with gaps as floats."""
    if pa.types.is_floating(cells.type):
        return bool(pc.all(pc.equal(pc.floor(cells), cells).filter(pc.is_finite(cells))).as_py())
    return bool(pa.types.is_integer(cells.type))


def _counts_rows(cells: pa.ChunkedArray) -> bool:
    if not _are_whole(cells) or len(cells) <= MOST_KINDS:
        return False
    values = np.sort(cells.to_numpy())
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())
