"""Dates and times of day, however they are written, as seconds since 1970."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.base.arrays import Floats, Ints
from cia_cli.data.encoders.units import first_unread
from cia_cli.data.table import Table, is_string

_DAY = 86_400
_PARTS = (
    r"(?i)^(?P<date>.*?)(?:(?:^|T|,? +)(?P<hour>[0-2]?\d):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:\.\d+)?))?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
# Each format with its shape, since strptime would take the 24 of 24-01-31 for the year 24.
_FORMATS = {
    "%Y %m %d": r"\d{4} \d\d? \d\d?",
    "%d %m %Y": r"\d\d? \d\d? \d{4}",
    "%m %d %Y": r"\d\d? \d\d? \d{4}",
    "%d %m %y": r"\d\d? \d\d? \d\d",
    "%m %d %y": r"\d\d? \d\d? \d\d",
    "%d %b %Y": r"\d\d? \pL+ \d{4}",
    "%d %b %y": r"\d\d? \pL+ \d\d",
    "%b %d %Y": r"\pL+ \d\d? \d{4}",
}
_FORMATS_SINCE_3 = {"%y %m %d": r"\d\d \d\d \d\d", "%b %d %y": r"\pL+ \d\d? \d\d"}
_YEAR_FIRST = "%y %m %d"
# The two-digit years among which the 2000s may end and the 1900s begin.
_TURN = 15, 50
_CENTURY = 36_525 * _DAY
_MONTH_ALONE = r"^((?:19|20)\d\d[-/]\d\d)$"
# Such as 1.2.10 or 2 4 16. Excel writes a short date with slashes.
_NO_DATE = r"^(\d\.\d+\.\d\d|\d+\.\d\.\d\d|[\d ]+)$"
_REMEDY = "Write the dates as 2024-01-31, and leave gaps empty. Or choose columns with --input."


@dataclass(frozen=True)
class Style:
    """How one table's dates were read, which settles those of other tables."""

    format: str
    turn: int | None
    """The first two-digit year that is in the 1900s. None leaves that to strptime."""


def holds_dates(cells: pa.ChunkedArray, encoding: int) -> bool:
    """Whether most of its values are dates. The others are then slips, and no categories."""
    if not is_string(cells.type):
        return bool(pa.types.is_temporal(cells.type))
    sample = pc.unique(cells).drop_null()[:1000]
    readable = np.any([~np.isnan(each) for _, each in _readings(sample, encoding)], axis=0)
    return bool(2 * readable.sum() > len(sample))


def seconds(
    table: Table, column: str, encoding: int, known: Style | None = None
) -> tuple[Floats, Style | None]:
    """The column's moments, and the style in which they were read."""
    cells = table.column(column)
    if pa.types.is_duration(cells.type):
        return _floats(cells.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6, None
    if pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.timestamp("us"), safe=False)
    coded = cells.cast(pa.string()).combine_chunks().dictionary_encode()
    readings = dict(_readings(coded.dictionary, encoding))
    whole = [name for name, each in readings.items() if not np.isnan(each).any()]
    if not whole:
        problem = f"holds dates, but {first_unread(coded, readings.values())}"
        raise table.fault(column, problem, _REMEDY)
    chosen = known.format if known and known.format in whole else _format(readings, whole)
    if chosen is None:
        unclear = coded.dictionary[(readings[whole[0]] != readings[whole[1]]).argmax()]
        problem = "and none shows whether the day or the month comes first"
        raise table.fault(column, f"has dates such as '{unclear}', {problem}", _REMEDY)
    moments, turn = readings[chosen], None
    if encoding > 2:
        turn = known.turn if known and known.turn else _turn_of_century(moments)
        if "%y" in chosen and turn is None:
            raise table.fault(column, "has two-digit years that fit either century", _REMEDY)
        if "%y" in chosen and turn:
            moments = np.where(_years(moments) >= 2000 + turn, moments - _CENTURY, moments)
    moments = np.append(moments, np.nan)[coded.indices.fill_null(-1).to_numpy()]
    return moments, Style(chosen, turn)


def calendar(moments: Floats) -> list[Floats]:
    """The day of the year, the day of the week and the time of day. A gap stays NaN."""
    days = np.floor(moments / _DAY)
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    in_year = (dates - dates.astype("datetime64[Y]")).astype(float)
    # 1 January 1970 was a Thursday.
    return [np.where(np.isnan(days), np.nan, in_year), (days + 3) % 7, moments % _DAY]


def _format(readings: dict[str, Floats], whole: list[str]) -> str | None:
    """Chooses among the formats that fit the `whole` column. None if their dates differ."""
    if _YEAR_FIRST in whole and len(whole) > 1:
        # Days reach the end of a month, and recent years do not. Otherwise the year is last.
        first, last = (_years(readings[name]) % 100 for name in (_YEAR_FIRST, whole[0]))
        if first.max() < 28 <= last.max():
            return _YEAR_FIRST
        whole = [name for name in whole if name != _YEAR_FIRST]
    return whole[0] if (readings[whole[0]] == readings[whole[-1]]).all() else None


def _turn_of_century(moments: Floats) -> int | None:
    """The middle of the longest stretch of years that no date has. Today's date has no say."""
    years = np.unique([_TURN[0], *np.clip(_years(moments) % 100, *_TURN), _TURN[1]])
    longest = np.diff(years).argmax()
    before, after = years[longest : longest + 2]
    return int(before + after + 1) // 2 if after - before > 1 else None


def _years(moments: Floats) -> Ints:
    return moments.astype("datetime64[s]").astype("datetime64[Y]").astype(np.int64) + 1970


def _readings(texts: pa.Array, encoding: int) -> Iterator[tuple[str, Floats]]:
    """Under each format, the seconds of each text, or NaN where it does not fit."""
    parts = pc.extract_regex(pc.utf8_trim_whitespace(texts), _PARTS)
    date, clock = pc.struct_field(parts, "date"), _time_of_day(parts)
    timed = pc.and_(pc.equal(date, ""), pc.not_equal(pc.struct_field(parts, "hour"), ""))
    date = pc.if_else(timed, "1970-01-01", date)
    date = pc.if_else(pc.match_substring_regex(date, _NO_DATE), None, date)
    date = pc.replace_substring_regex(date, _MONTH_ALONE, r"\1-01")
    date = pc.replace_substring_regex(date, r"[-/.,\s]+", " ")
    for name, shape in (_FORMATS | (_FORMATS_SINCE_3 if encoding > 2 else {})).items():
        shaped = pc.if_else(pc.match_substring_regex(date, f"^{shape}$"), date, None)
        read = pc.strptime(shaped, name, "s", error_is_null=True)
        yield name, _floats(read.cast(pa.int64())) + clock


def _time_of_day(parts: pa.StructArray) -> Floats:
    """In UTC, where a zone is given."""

    def number(name: str) -> Floats:
        return _floats(pc.utf8_lpad(pc.struct_field(parts, name), 1, "0"))

    def says(name: str, word: str) -> Floats:
        return _floats(pc.equal(pc.utf8_upper(pc.struct_field(parts, name)), word))

    hour = number("hour")
    hour = np.where(says("half", ""), hour, hour % 12 + 12 * says("half", "PM"))
    ahead = (1 - 2 * says("sign", "-")) * (60 * number("hours") + number("minutes"))
    return 60 * (60 * hour + number("minute") - ahead) + number("second")


def _floats(values: pa.Array) -> Floats:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
