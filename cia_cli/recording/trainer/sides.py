"""Settles the members and the non-members when a training has ended, and stores them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cia_cli.recording.trainer.batches import key_of, padded_on_left
from cia_cli.recording.trainer.data_sets import Reader, as_evaluated
from cia_cli.recording.trainer.sample import Row, Sample
from cia_cli.runs.fed_rows import MEMBERS, NON_MEMBERS, PIXELS, write_places, write_rows


@dataclass
class Sides:
    members: list[Row]
    others: dict[str, list[Row]] = field(default_factory=dict)
    """By the name of their evaluation set."""
    augmented: bool = False

    def padded_on_left(self, width: int, padding: int) -> "Sides":
        def padded(rows: list[Row]) -> list[Row]:
            return [replace(r, record=padded_on_left(r.record, width, padding)) for r in rows]

        others = {name: padded(rows) for name, rows in self.others.items()}
        return replace(self, members=padded(self.members), others=others)

    def store(self, run: Path) -> None:
        if not self.members:
            return
        write_rows(run / MEMBERS, _table(self.members))
        write_places(run, [row.place for row in self.members])
        if every := [row for rows in self.others.values() for row in rows]:
            write_rows(run / NON_MEMBERS, _table(every))
        for name, rows in self.others.items():
            if rows and len(self.others) > 1:
                own = f"{Path(NON_MEMBERS).stem}-{re.sub(r'[^A-Za-z0-9]+', '-', name)}"
                write_rows((run / NON_MEMBERS).with_stem(own), _table(rows))


def sides_of(reader: Reader, fed: Sample, last_step: int, most: int) -> Sides:
    """The members are what was `fed` up to the `last_step`, which gave the released model."""
    trainer, trained = reader.trainer, fed.keys
    sets = trainer.eval_dataset
    sets = sets if isinstance(sets, Mapping) else {} if sets is None else {"": sets}
    if reader.is_steady(trainer.train_dataset):
        members = {key: row for key, row in fed.rows.items() if row.step <= last_step}
        reader.locate(members, len(trained))
        # Those that have no place keep the order in which they were fed.
        sides = Sides(sorted(members.values(), key=lambda r: (r.place is None, r.place or 0)))
    else:
        sides = Sides(_unaugmented(reader, [*sets.values()], last_step, most), augmented=True)
        trained = np.array([key_of(row.record) for row in sides.members], np.uint64)
    for name, data in sets.items() if sides.members else ():
        rows = reader.sample(data, max(most // len(sets), 1))
        copies = np.isin(np.array([key_of(row.record) for row in rows], np.uint64), trained)
        sides.others[name] = [row for row, is_copy in zip(rows, copies, strict=True) if not is_copy]
    return sides


def _unaugmented(reader: Reader, evaluation: Sequence[Any], last_step: int, most: int) -> list[Row]:
    """What was fed cannot be traced to its rows, so they are members only if all of them are."""
    trainer, state = reader.trainer, reader.trainer.state
    # A row that one epoch dropped is hardly dropped by the next as well.
    if state.epoch * last_step / state.global_step < 1 + trainer.args.dataloader_drop_last:
        return []
    data = as_evaluated(trainer.train_dataset, next(iter(evaluation), None))
    return reader.sample(data, most) if reader.is_steady(data) else []


def _table(rows: Sequence[Row]) -> pa.Table:
    fed = {name: _column(name, [row.record[name] for row in rows]) for name in rows[0].record}
    return pa.table(dict(_other_columns(rows)) | fed)


def _column(name: str, cells: list[Any]) -> pa.Array:
    if name == PIXELS or cells[0].ndim > 1:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(cells))
    return pa.array(cells if cells[0].ndim else np.stack(cells))


def _other_columns(rows: Sequence[Row]) -> Iterator[tuple[str, pa.Array]]:
    for name in dict.fromkeys(name for row in rows for name in row.columns):
        # The audit can do without a column of mixed types, or one that Parquet cannot hold.
        with suppress(pa.ArrowException, OverflowError):
            column = pa.array([row.columns.get(name) for row in rows])
            if "struct<>" not in str(column.type):
                yield name, column
