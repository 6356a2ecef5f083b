"""Reads a trainer's data sets through a copy of its collator, once the training is over."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from cia_cli.data.encoders.token_rows import IDS, TOKEN_COLUMNS
from cia_cli.recording.trainer.batches import Kind, key_of, records_in
from cia_cli.recording.trainer.sample import MOST_BYTES, Row

_REPEATS = 16
# A short training on a huge data set must not end with a long search through it.
_ALWAYS_SEARCHED = 200_000


@dataclass
class Reader:
    trainer: Any
    kind: Kind

    def __post_init__(self) -> None:
        # A collator may have a random generator of its own.
        collator = copy.deepcopy(self.trainer.data_collator)
        self._collate = self.trainer._get_collator_with_removed_columns(collator)

    def sample(self, data: Any, most: int) -> list[Row]:
        """Rows at random, in the data set's order. Of a stream, the first ones."""
        if is_stream(data):
            # The copy fails for a stream that can be read only once.
            items: Iterable[tuple[int, Any]] = enumerate(copy.deepcopy(data))
        else:
            places = np.random.default_rng(0).permutation(len(data))[:most].tolist()
            items = ((place, data[place]) for place in places)
        rows, size = [], 0
        for row in islice(self._rows(items), most):
            if (size := size + row.size) > MOST_BYTES:
                break
            rows.append(row)
        return sorted(rows, key=lambda row: row.place or 0)

    def is_steady(self, data: Any) -> bool:
        """Whether a row is the same each time, as it is without augmentation."""
        if is_stream(data):
            return True
        first, second = ([key_of(r.record) for r in self.sample(data, _REPEATS)] for _ in range(2))
        return first == second

    def locate(self, rows: Mapping[int, Row], trained: int) -> None:
        """Gives those of the `trained` records their places and columns. They are keyed by hash."""
        data, lacking = self.trainer.train_dataset, dict(rows)
        # A packed data set no longer says which rows it was made of.
        if is_stream(data) or getattr(self.trainer.args, "packing", False):
            return
        places = range(min(len(data), max(_ALWAYS_SEARCHED, 2 * trained)))
        given = _rows_as_given(self.trainer)
        for found in self._rows((given[place], data[place]) for place in places):
            if row := lacking.pop(key_of(found.record), None):
                row.place, row.columns = found.place, found.columns
            if not lacking:
                break

    def _rows(self, items: Iterable[tuple[int, Any]]) -> Iterator[Row]:
        for place, item in items:
            columns = _plain_columns(item)
            for record in (records := records_in(self._collate([item]), self.kind)):
                yield Row(record, 0, place, columns if len(records) == 1 else {})


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not hasattr(data, "__len__")


def as_evaluated(data: Any, evaluation: Any) -> Any:
    """The training set with the transform of an evaluation set, in datasets or in torchvision."""
    if hasattr(data, "with_format") and hasattr(evaluation, "format"):
        form = evaluation.format
        shown = form["type"], form["columns"], form["output_all_columns"]
        return data.with_format(*shown, **form["format_kwargs"])
    if hasattr(data, "transform") and hasattr(evaluation, "transform"):
        data = copy.copy(data)
        data.transform = evaluation.transform
    return data


def _rows_as_given(trainer: Any) -> Any:
    """TRL drops rows with nothing to learn and may shuffle, and datasets notes where each was."""
    data, options = trainer.train_dataset, getattr(trainer.args, "dataset_kwargs", None) or {}
    is_prepared = hasattr(trainer.args, "packing") and not options.get("skip_prepare_dataset")
    indices = getattr(data, "_indices", None) if is_prepared else None
    return range(len(data)) if indices is None else indices.column(0).to_numpy().tolist()


def _plain_columns(item: Any) -> dict[str, Any]:
    """Texts, chats and such as a person's number. They show a record's format and its owner."""

    def is_plain(value: Any) -> bool:
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
        return bool(is_chat) or isinstance(value, str | int | float)

    named = item.items() if isinstance(item, Mapping) else ()
    return {n: v for n, v in named if n not in (IDS, *TOKEN_COLUMNS, "label") and is_plain(v)}
