"""Excel and OpenDocument workbooks. Their cells are then read as those of a CSV file are."""

import zipfile
from collections.abc import Container
from datetime import timedelta
from itertools import chain
from pathlib import Path

import pyarrow as pa
import python_calamine as calamine

from cia_cli.base.errors import InputError, listed, refusing
from cia_cli.data.guards import require_text
from cia_cli.data.readers.delimited import MOST_TITLES, typed_table


def read_spreadsheet(
    path: Path, label: str, names: Container[str | None], as_typed: Container[str] = ()
) -> pa.Table:
    """The one sheet with cells, or else the one that has the `label` in its header."""
    cause = f"{path} is not a whole workbook, or has a password"
    remedy = "Save it again as .xlsx or as 'CSV UTF-8'."
    with refusing(cause, remedy, calamine.CalamineError, zipfile.error):
        sheets = _filled_sheets(path)
    if not sheets:
        raise InputError(f"{path} is empty.", "Give a file that holds records.")

    def labelled(rows: int) -> list[calamine.CalamineSheet]:
        """The sheets that have the `label` in their first `rows`."""
        return [each for each in sheets if label in map(_text, chain(*each.to_python(nrows=rows)))]

    if len(chosen := labelled(1) or labelled(MOST_TITLES + 1) or sheets) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the records: "
            f"{listed([sheet.name for sheet in chosen])}.",
            "Name a column of the right one with --label, or save that sheet alone.",
        )
    columns = [pa.array(map(_text, cells)) for cells in zip(*chosen[0].to_python(), strict=True)]
    cells = pa.table(columns, names=list(map(str, range(len(columns)))))
    return typed_table(cells, path, label, names, as_typed)


def _filled_sheets(path: Path) -> list[calamine.CalamineSheet]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        require_text(size, f"The workbook {path}")
    shown = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
        names = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == shown]
        sheets = list(map(book.get_sheet_by_name, names))
    return [sheet for sheet in sheets if sheet.height]


def _text(cell: object) -> str:
    """A workbook has no whole numbers: it stores 1 as 1.0."""
    cell = cell.total_seconds() if isinstance(cell, timedelta) else cell
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()
