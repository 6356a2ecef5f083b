"""`cia canaries`: mislabelled records or secrets, for a training of the user's own."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from cia_cli.base.errors import InputError
from cia_cli.base.files import make_private_folder, require_unused, user_path, write_atomically
from cia_cli.base.progress import Listener, silent
from cia_cli.data.canaries import FILES, mislabelled, require_count
from cia_cli.data.named import NAMES, locate
from cia_cli.data.secrets import Pattern
from cia_cli.data.table import is_array, read_parts
from cia_cli.schema.documents.comparison import CanariesDocument
from cia_cli.schema.profile import DataOptions

_MOST_SECRETS = 100_000


def canaries(
    data: str | Path | None,
    count: int,
    out: str | Path,
    *,
    label: str = "label",
    secret: str | None = None,
    seed: int | None = None,
    progress: Listener = silent,
) -> CanariesDocument:
    """Writes canaries in two tables, by a coin flip each: one to train on, and one to keep out.

    Args:
        data: Records like those of the training, as a file or a folder of pictures. Or None.
        count: How many to make. About half are to be trained on.
        out: A new folder, which `audit` later takes as its `canaries`.
        label: The column of labels, or several with commas between.
        secret: In place of `data`, for a language model: a pattern, such as "My PIN is ######".
        seed: For a repeatable draw. Training must not depend on it.
        progress: Called with each event of the work. The events are internal.
    """
    if (data is None) == (secret is None):
        raise InputError(
            "Canaries are made either of your records or of a pattern.",
            "Give --data PATH, or for a language model --secret 'My PIN is ######'.",
        )
    source = "secrets.csv" if data is None else locate(str(data))
    folder, rng = user_path(out), np.random.default_rng(seed)
    if source in NAMES:
        raise InputError(
            f"{source} is built in, so cia does the training too.",
            f"Use cia audit --data {source} --canaries {count}.",
        )
    require_unused(folder, "Choose another --out.")
    if secret is None:
        table = mislabelled(read_parts(source, DataOptions(label=label))[0], label, count, rng)
    else:
        require_count(count, _MOST_SECRETS)
        table = pa.table({"text": Pattern(secret).draw(count, rng)})
    # Neither table may be empty. Redrawing so rare an outcome moves no bound that matters.
    while not 0 < (planted := rng.random(count) < 0.5).sum() < count:
        continue
    suffix = Path(source).suffix.lower() if Path(source).suffix.lower() in _WRITERS else ".parquet"
    make_private_folder(folder)
    paths = {role: folder / f"{name}{suffix}" for role, name in FILES.items()}
    for role, path in paths.items():
        content = io.BytesIO()
        _WRITERS[suffix](table.filter(planted if role == "planted" else ~planted), content)
        write_atomically(path, content.getvalue())
    return CanariesDocument(
        folder=str(folder),
        planted=str(paths["planted"]),
        planted_count=int(planted.sum()),
        withheld_count=int((~planted).sum()),
        secret=secret,
    )


def _write_npz(table: pa.Table, file: io.BytesIO) -> None:
    cells = {name: table[name].combine_chunks() for name in table.column_names}
    arrays: dict[str, Any] = {
        name: each.to_numpy_ndarray() if is_array(each.type) else np.array(each.to_pylist())
        for name, each in cells.items()
    }
    np.savez(file, **arrays)


_WRITERS = {".csv": pyarrow.csv.write_csv, ".npz": _write_npz, ".parquet": pq.write_table}
