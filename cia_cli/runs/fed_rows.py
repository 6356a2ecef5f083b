"""The files in which a run keeps the rows that a trainer fed its model."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from cia_cli.base.files import write_atomically
from cia_cli.runs.stored import damaged

SAVED, RECORDS = "model", "records"
MEMBERS, NON_MEMBERS = f"{RECORDS}/members.parquet", f"{RECORDS}/non-members.parquet"
LABELS, PIXELS = "labels", "pixel_values"
_PLACES = f"{RECORDS}/rows.json"


def write_rows(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, content := pa.BufferOutputStream())
    write_atomically(path, content.getvalue().to_pybytes())


def write_places(run: Path, places: list[int | None]) -> None:
    write_atomically(run / _PLACES, json.dumps(places).encode())


def read_places(run: Path) -> list[int | None]:
    """Each member's row in the trainer's data set, where that is known."""
    try:
        return TypeAdapter(list[int | None]).validate_json((run / _PLACES).read_bytes())
    except (OSError, ValidationError) as error:
        raise damaged(run, f"{_PLACES} cannot be read") from error


def as_fed(pixels: Any) -> Any:
    """The preprocessing of pictures that were stored after theirs."""
    return pixels
