"""Parquet files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cia_cli.base.errors import InputError
from cia_cli.data.limits import require_bytes, require_rows


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".parquet", ".pq") or file.read(4) == b"PAR1"


def read_parquet(path: Path) -> pa.Table:
    try:
        file = pq.ParquetFile(path)
        require_rows(file.metadata.num_rows, path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_bytes(sum(group.total_byte_size for group in groups), str(path))
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}",
            "Give a sound copy. A file in another format needs that format's extension.",
        ) from error
    # pandas saves its index as columns, and a row's number is no feature.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return table.replace_schema_metadata({"index": "\n".join(map(str, index))})
