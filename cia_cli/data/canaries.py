"""Canaries: mislabelled records, or secrets, that enter training by a coin flip each."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.core.records import IGNORED, Records
from cia_cli.core.truth import CANARIES, NOBODY, Role, Truth
from cia_cli.data.dataset import Dataset
from cia_cli.data.labels import label_columns
from cia_cli.data.secrets import Secrets
from cia_cli.data.table import Table

FILES: dict[Role, str] = {"planted": "add-to-training", "withheld": "keep-out"}
"""The names of the two tables in a folder from `cia canaries`."""
_FEWEST, _LABELS_TRIED = 10, 16


def require_count(count: int, most: int) -> None:
    if not _FEWEST <= count <= most:
        raise InputError(
            f"{count:,} canaries are asked for, and this data allows {_FEWEST} to {most:,}.",
            "A few hundred can prove an epsilon of about 3. More data allows more.",
        )


def with_canaries(dataset: Dataset, count: int, seed: int, secrets: Secrets | None) -> Dataset:
    """Each gets the most unlike of some others' labels. A text is mixed up, or becomes a secret."""
    usable = np.arange(dataset.train_size)
    usable = usable if dataset.left_out is None else usable[~dataset.left_out[usable]]
    require_count(count, len(usable) // 3)
    rng, labels = derive_rng(seed, "canaries"), dataset.records.labels.clone()
    usable = dataset.in_content_order(usable)
    rows = rng.choice(usable, count, replace=False)
    flags = np.isin(np.arange(len(labels)), rows)
    left_out = flags if dataset.left_out is None else flags | dataset.left_out
    dataset = replace(dataset, canaries=flags, left_out=left_out)
    if dataset.task.form.generates:
        records = _scrambled(dataset.records, rows, rng)
        if secrets:
            places = np.arange(len(records))
            places[rows] = len(records) + np.arange(count)
            records = (records + secrets.records(secrets.pattern.draw(count, rng)))[places]
        return replace(dataset, records=records)
    if dataset.task.form.tags:
        own, classes = labels[torch.from_numpy(rows)], len(dataset.classes)
        wrong = (own + torch.from_numpy(rng.integers(1, classes, own.shape))) % classes
        labels[torch.from_numpy(rows)] = wrong.where(own != IGNORED, IGNORED)
        return replace(dataset, records=replace(dataset.records, labels=labels))
    others = labels[torch.from_numpy(rng.choice(usable, (count, _LABELS_TRIED)))]
    gaps = others - labels[torch.from_numpy(rows)].unsqueeze(1)
    unlike = (gaps != 0).int() if gaps.ndim == 2 else gaps.abs().flatten(2).sum(dim=2)
    labels[torch.from_numpy(rows)] = others[torch.arange(count), unlike.argmax(dim=1)]
    return replace(dataset, records=replace(dataset.records, labels=labels))


def _scrambled(records: Records, rows: Ints, rng: np.random.Generator) -> Records:
    tokens, labels = records.stored.clone(), records.labels.clone()
    for row in rows.tolist():
        places = np.flatnonzero(labels[row] != IGNORED)
        tokens[row, places] = labels[row, places] = labels[row, rng.permutation(places)]
    return replace(records, stored=tokens, labels=labels)


def flip_coins(dataset: Dataset, truth: Truth, seed: int) -> Truth:
    """A planted one goes to a client drawn at random."""
    if dataset.canaries is None:
        return truth
    rng = derive_rng(seed, "coins")
    rows = dataset.in_content_order(np.flatnonzero(dataset.canaries))
    planted, owner, role = rng.random(len(rows)) < 0.5, truth.owner.copy(), truth.role.copy()
    owner[rows] = np.where(planted, rng.integers(len(truth.clients), size=len(rows)), NOBODY)
    role[rows] = np.where(planted, *CANARIES)
    return Truth(truth.clients, owner, role)


def mislabelled(table: Table, label: str, count: int, rng: np.random.Generator) -> pa.Table:
    """Some of the table's rows, each with the label cells of a row whose labels differ."""
    require_count(count, len(table))
    columns = {name: table.column(name, "--label") for name in label_columns(label, table.names)}
    cells = np.array(list(map(str, zip(*(c.to_pylist() for c in columns.values()), strict=True))))
    rows, others = rng.choice(len(table), count, replace=False), rng.permutation(len(table))
    if len(set(cells)) == 1:
        raise InputError(f"The label '{label}' is the same for every record.", "Check --label.")
    unlike = {cell: others[cells[others] != cell][:count] for cell in set(cells[rows])}
    donors = [rng.choice(unlike[cell]) for cell in cells[rows]]
    chosen = table.arrow.take(rows)
    for name, column in columns.items():
        taken = column.take(donors)
        if _has_one_for_each_word(table, name):
            pairs = zip(taken.to_pylist(), chosen[name].to_pylist(), strict=True)
            taken = pa.array([np.resize(t, len(own)).tolist() for t, own in pairs], column.type)
        chosen = chosen.set_column(chosen.column_names.index(name), name, taken)
    return chosen


def _has_one_for_each_word(table: Table, label: str) -> bool:
    """Such tags have to stay as many as the words."""
    lists = (name for name in table.names if pa.types.is_list(table.column(name).type))
    lengths = {name: pc.list_value_length(table.column(name)) for name in lists}
    own = lengths.pop(label, None)
    return own is not None and not own.null_count and any(map(own.equals, lengths.values()))
