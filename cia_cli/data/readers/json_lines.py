"""JSON Lines: an object on each line. Lists and objects within it stay nested."""

from pathlib import Path

import pyarrow as pa
import pyarrow.json

from cia_cli.base.errors import InputError
from cia_cli.data.limits import require_rows
from cia_cli.data.readers.text_files import read_utf8


def read_json_lines(path: Path) -> pa.Table:
    content = read_utf8(path, "Save it as UTF-8.")
    if content.lstrip().startswith(b"["):
        raise InputError(
            f"{path} is a JSON list, and not JSON Lines.",
            "Write one object a line, as pandas does with to_json(orient='records', lines=True).",
        )
    # In one block, an error's row counts from the start of the file.
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(content), options)
    except pa.ArrowException as error:
        raise InputError(
            f"{path} is not a table in JSON Lines: {str(error)[:200].rstrip('.')}.",
            "Write one object a line, of at most 1 MB, with one type for each key. Write a gap as "
            "null, since JSON has no NaN. Rows count from 0.",
        ) from error
    require_rows(len(table), path)
    return table
