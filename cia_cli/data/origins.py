"""Where the rows of a data set stand in the user's files."""

from pathlib import Path

import numpy as np

from cia_cli.data.predictions import member_flags
from cia_cli.data.table import joined, read_parts, tables_in
from cia_cli.schema.profile import DataOptions, Profile

Origin = tuple[int, str]
"""A row, counted from 0 without the header and empty lines, and the name of its file."""


def training_origins(source: str, options: DataOptions, count: int) -> list[Origin]:
    """Of the `count` rows of a source's training part. A picture is a file of its own."""
    if not (path := Path(source)).is_dir():
        return [(row, _shown(path.name)) for row in range(count)]
    if files := tables_in(path, "train"):
        return _rows_of(files, options)
    inside = "train/" if (path / "train").is_dir() else ""
    pictures = read_parts(source, options)[0].column("image")
    names = (name for chunk in pictures.chunks for name in chunk.field("path").to_pylist())
    # The reader keeps names in ASCII.
    plain = (name.encode().decode("unicode_escape") for name in names)
    return [(row, _shown(inside + name)) for row, name in enumerate(plain)]


def member_origins(source: str, profile: Profile) -> list[Origin]:
    """Of the members in a table of predictions, where they stand among the non-members."""
    table = joined(read_parts(source, profile.data, "--predictions"))
    every = training_origins(source, profile.data, len(table))
    if Path(source).is_dir():
        every += _rows_of(tables_in(Path(source), "test"), profile.data)
    return [every[row] for row in np.flatnonzero(member_flags(table, profile.predictions.member))]


def _rows_of(files: list[Path], options: DataOptions) -> list[Origin]:
    sizes = ((file, len(read_parts(str(file), options)[0])) for file in files)
    return [(row, _shown(file.name)) for file, size in sizes for row in range(size)]


def _shown(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="backslashreplace").decode()
