"""CSV as spreadsheets save it. Arrow parses; this settles the separator and the decimal mark."""

import csv
import io
import re
from collections.abc import Container, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cia_cli.base.errors import InputError, refusing
from cia_cli.data.guards import require_rows
from cia_cli.data.readers.text_files import read_utf8

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"]
_BLOCK_BYTES = 2**24
MOST_TITLES = 20
"""The most lines above a header."""
# Blank lines, and Excel's line that names the separator.
_PREAMBLE = re.compile(rb"\A(?:(?: *|sep=.)[\r\n])+")
_FIRST_LINE = re.compile(rb'(?:"[^"]{0,1000}"|[^\r\n])*+')
_WITH_POINT = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
_WITH_COMMA = r"^[+-]?(\d+,?\d*|,\d+)([eE][+-]?\d+)?$"
_MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# A leading zero marks a code, such as a site's, which must keep its spelling.
_WHOLE = r"^-?(0|[1-9]\d{0,17})$"
_CODE = r"^\d+$"


def read_delimited(
    path: Path, label: str, names: Container[str | None], as_typed: Container[str] = ()
) -> pa.Table:
    """Columns of `names`, such as sites, keep their spelling. In those and `label`, NA is text.

    Columns that are wanted `as_typed` keep every character.
    """
    remedy = "Save it as 'CSV UTF-8'. A file in another format needs that format's extension."
    content = _from_header(_PREAMBLE.sub(b"", read_utf8(path, remedy)), label, path)
    separator = _separator(content, path)
    cells = _cells(content, separator, path)
    if any(pc.any(pc.match_substring_regex(column, "[\r\n]")).as_py() for column in cells.columns):
        _require_closed_quotes(content, separator, path)
    return typed_table(cells, path, label, names, as_typed, separator)


def typed_table(
    cells: pa.Table,
    path: Path,
    label: str,
    names: Container[str | None],
    as_typed: Container[str],
    separator: str = ",",
) -> pa.Table:
    """Named columns of numbers, flags and text, from `cells` of text that include the header."""
    table = _without_empty_parts(cells, path, label, names, as_typed)
    require_rows(len(table), path)
    each_name = enumerate(table.column_names)
    places = [place for place, name in each_name if name not in names and name not in as_typed]
    mark = _decimal_mark(table.select(places), separator, path)
    columns = [_typed(each, mark) if n in places else each for n, each in enumerate(table.columns)]
    return pa.table(columns, names=table.column_names)


def _from_header(content: bytes, label: str, path: Path) -> bytes:
    """Drops the titles above a header. They are the lines with fewer cells than it has."""
    above: list[str] = []
    start = 0
    while len(above) <= MOST_TITLES and start < len(content):
        line = _header(content, start)
        for mark in _SEPARATORS:
            names = [name.strip() for name in _split(line, mark)]
            wider = above and len(names) > max(1, *(len(_split(each, mark)) for each in above))
            if label in names and len(names) > 1:
                return content[start:] if wider or not _fits(content, path) else content
            # A line of numbers that is too long is a faulty record, and no header.
            is_header = wider and not any(re.match(_WITH_COMMA, name) for name in names)
            if is_header and _fits(content[start:], path, mark) and not _fits(content, path):
                return content[start:]
        above.append(line)
        start += len(line.encode()) + 1
    return content


def _require_closed_quotes(content: bytes, separator: str, path: Path) -> None:
    """Arrow lets a stray quote swallow the rows that follow it."""
    rows, line = csv.reader(io.StringIO(content.decode(), ""), delimiter=separator, strict=True), 0
    try:
        for _ in rows:
            line = rows.line_num
    except csv.Error as error:
        raise InputError(
            f"A quote in line {line + 1} of {path} is not closed where its cell ends.",
            "Put that cell in quotes, and double the quotes inside it.",
        ) from error


def _separator(content: bytes, path: Path) -> str:
    """The one that splits the header. Numbers cannot tell, since they may hold commas."""
    header = _header(content)
    splitting = [each for each in _SEPARATORS if len(_split(header, each)) > 1]
    if len(splitting) > 1:
        fitting = [each for each in splitting if _fits(content, path, each)]
        if len(fitting) > 1:
            kinds = " or by ".join(_SEPARATORS[each] for each in fitting)
            raise InputError(
                f"The columns of {path} could be separated by {kinds}.",
                "Take the other marks out of the columns' names, or put the names in quotes.",
            )
        splitting = fitting or [max(splitting, key=lambda each: len(_split(header, each)))]
    # One word that heads rows of one cell names the only column, as in a file of texts.
    if not splitting and len(header.split()) == 1 and _fits(content, path, ","):
        return ","
    if not splitting:
        raise InputError(
            f"The first line of {path} is not a header with several columns.",
            "Start the file with the columns' names, separated by commas, semicolons or tabs.",
        )
    return splitting[0]


def _header(content: bytes, start: int = 0) -> str:
    """The line from `start`, in which a quoted name may be wrapped."""
    line = _FIRST_LINE.match(content, start)
    return line[0].decode() if line else ""


def _split(line: str, separator: str) -> list[str]:
    # The csv module refuses a longer cell, and no name is that long.
    lines = io.StringIO(re.sub(r"[^\"\r\n,;|\t]{1000,}", "long", line), "")
    return next(csv.reader(lines, delimiter=separator), [])


def _fits(content: bytes, path: Path, separator: str | None = None) -> bool:
    """Whether it is a table under that `separator`, or else under the one that its header has."""
    try:
        _cells(content, separator or _separator(content, path), path)
    except InputError:
        return False
    return True


def _cells(content: bytes, separator: str, path: Path) -> pa.Table:
    """Every cell as text, the header's too."""
    names = [str(place) for place in range(len(_split(_header(content), separator)))]
    remedy = (
        "Give every row as many cells as the first line has. Remove notes, and put cells that hold "
        f"{_SEPARATORS[separator]} in quotes."
    )
    with refusing(f"The rows of {path} do not match its header", remedy, pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;") else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )


def _without_empty_parts(
    cells: pa.Table,
    path: Path,
    label: str,
    text_columns: Container[str | None],
    as_typed: Container[str],
) -> pa.Table:
    columns = [pc.utf8_trim_whitespace(column) for column in cells.columns]
    filled = pc.not_equal(pc.binary_join_element_wise(*columns, ""), "")
    columns = [column.filter(filled) for column in columns]
    titles = _titles([column[: 2 * MOST_TITLES].to_pylist() for column in columns], label)
    columns = [column[titles:] for column in columns]
    if len(columns[0]) < 2:
        raise InputError(f"{path} has no rows.", "Give a file that holds records.")
    names, kept = [], []
    for place, column in enumerate(columns):
        name, values = column[0].as_py(), column[1:]
        gaps = [""] if name == label or name in text_columns else GAPS
        values = pc.if_else(pc.is_in(values, pa.array(gaps)), None, values)
        if name in as_typed:
            values = cells.column(place).filter(filled)[titles + 1 :]
        if name:
            names.append(name)
            kept.append(values)
        # A first column with no name is the index that pandas and R write.
        elif place and values.null_count < len(values):
            raise InputError(
                f"Column {place + 1} of {path} has no name.",
                "Give the header a name for every column.",
            )
    return pa.table(kept, names=names)


def _titles(columns: Sequence[Sequence[str]], label: str) -> int:
    """How many rows above the header hold a title or a note, and leave most columns unnamed."""
    rows = list(zip(*columns, strict=True))
    for count, row in enumerate(rows[: MOST_TITLES + 1]):
        used = [place for place, column in enumerate(columns) if any(column[count + 1 :])]
        unnamed = any(not row[place] for place in used if place)
        if label in row or not unnamed or sum(map(bool, row)) > max(2, len(used) / 2):
            return count
    return 0


def _decimal_mark(table: pa.Table, separator: str, path: Path) -> str:
    """One for the whole file. 1,234 and 1.234 alone do not show which it is."""
    sure: dict[str, str] = {}
    unsure: dict[str, str] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not _all_match(column, f"{_WITH_POINT}|{_WITH_COMMA}"):
            continue
        for mark in ".,":
            marked = column.filter(pc.match_substring(column, mark))
            clear = marked.filter(pc.invert(pc.match_substring_regex(marked, _MAYBE_THOUSANDS)))
            for found, values in ((sure, clear), (unsure, marked)):
                if len(values):
                    found.setdefault(mark, f"'{values[0]}' in the column '{name}'")
    remedy = "Save the numbers with one decimal mark and no thousands separators, or as Parquet."
    if len(unsure) > 1:
        raise InputError(
            f"{path} mixes decimal marks, or has thousands separators: "
            f"{unsure['.']} and {unsure[',']}.",
            remedy,
        )
    usual = separator == "," and "." in unsure
    if unsure and not sure and not usual:
        raise InputError(
            f"In {path}, the mark of {next(iter(unsure.values()))} could be a decimal mark or a "
            "thousands separator.",
            remedy,
        )
    return next(iter(unsure), ".")


def _typed(column: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    if _all_match(column, _WHOLE):
        return column.cast(pa.int64())
    if _all_match(column, _CODE):
        return column
    if _all_match(column, _WITH_POINT if mark == "." else _WITH_COMMA):
        return pc.replace_substring(column, ",", ".").cast(pa.float64())
    if _all_match(column, "(?i)^(true|false)$"):
        return pc.equal(pc.utf8_lower(column), "true")
    return column


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())
