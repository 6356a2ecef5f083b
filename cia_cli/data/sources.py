"""Finds the data that a profile names."""

from pathlib import Path

from cia_cli.data.dataset import Dataset
from cia_cli.data.named import NAMES, canonical_name, load_named
from cia_cli.data.parquet import load_parquet
from cia_cli.errors import InputError, unknown_name
from cia_cli.files import user_path
from cia_cli.profile import DataOptions


def locate(source: str) -> str:
    """A data set's name, or an absolute path that holds from any working directory."""
    if name := canonical_name(source):
        return name
    path = user_path(source)
    if not source or not path.exists():
        raise InputError(
            f"'{source}' is neither a file nor the name of a data set.",
            f"{unknown_name('data set', source, NAMES).remedy} Or give a path to Parquet.",
        )
    return str(path.resolve())


def load_dataset(options: DataOptions) -> Dataset:
    source = locate(options.source)
    if source not in NAMES:
        return load_parquet(Path(source), options.label, options.client_column)
    if options.client_column is not None or options.label != DataOptions().label:
        raise InputError(
            f"The data set {source} has no columns to choose from.",
            "Leave out --label and --client-column, or give Parquet with --data.",
        )
    return load_named(source)
