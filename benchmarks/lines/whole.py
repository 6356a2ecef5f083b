"""Whole commands: their time, and the memory of all their processes together."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.lines import Options, Row, command

SAMPLE = 4000


def paper_table(options: Options) -> Iterator[Row]:
    asked = ["--profile", "paper-table", "--data", options.data, "--set", "runtime.trainer=stacked"]
    _, seconds, _ = command("sweep", *asked)
    yield ["Stacked: the paper's whole table", "", "", f"{seconds:.0f} s", ""]


def many_clients(options: Options) -> Iterator[Row]:
    """The paper's CNN on a sample of the pictures, with every attack and every update kept."""
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "sample.parquet")
        pq.write_table(pq.read_table(Path(options.data, "train.parquet")).slice(0, SAMPLE), sample)
        asked = ["--profile", "cifar10", "--data", sample, "--clients", 1000, "--rounds", 10]
        settings = ("federation.fraction=0.1", "split.members=2000", "shadows.count=2")
        document, seconds, peak = command("audit", *asked, *(f"--set={each}" for each in settings))
    clients = document["settings"]["federation.clients"]
    name = f"1,000 clients, 10% in each of 10 rounds ({clients} are drawn), trained and audited"
    yield [name, "", "", f"{seconds:.0f} s, {peak:.2f} GB", ""]


def ten_times(options: Options) -> Iterator[Row]:
    """From a CSV with a site column to the report."""
    for rows in (4000, 40_000):
        rng = np.random.default_rng(0)
        inputs, sites = rng.normal(size=(24, rows)).round(4), rng.choice(list("ABCD"), rows)
        labels = (inputs[:2].sum(axis=0) + rng.normal(size=rows) > 0).astype(int)
        columns = {f"x{n}": each for n, each in enumerate(inputs)} | {
            "site": sites,
            "label": labels,
        }
        with tempfile.TemporaryDirectory() as folder:
            csv.write_csv(pa.table(columns), path := Path(folder, "table.csv"))
            _, seconds, peak = command("audit", "--data", path, "--client-column", "site")
        yield [f"An audit of a CSV of {rows:,} rows", "", "", f"{seconds:.0f} s, {peak:.2f} GB", ""]
