"""`--scores`: one CSV row for each evaluated record."""

from pathlib import Path

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.files import as_csv, replaceable_file, write_atomically
from cia_cli.sources.run_case import RunCase

_COLUMNS = ("record", "member", "owner", "score", "flagged", "guess", "label", "part", "row")


def score_path(path: str | Path | None) -> Path | None:
    opening = ",".join(_COLUMNS[:6])
    return None if path is None else replaceable_file(path, "--scores", "a file of scores", opening)


def write_scores(
    path: Path, case: RunCase, rows: Ints, scores: Floats, flagged: Flags, guess: Ints | None = None
) -> None:
    dataset, truth = case.dataset, case.truth
    # Both nobody and an owner that is not known come out empty.
    names, in_test = np.array([*truth.clients, ""], dtype=object), rows >= dataset.train_size
    guess = np.full(len(rows), -1) if guess is None else guess
    columns = (
        *(rows, truth.member[rows].astype(int), names[truth.owner[rows]]),
        *(scores, flagged.astype(int), names[guess]),
        np.array(dataset.group_names, dtype=object)[dataset.label_groups[rows]],
        *(np.where(in_test, "test", "train"), rows - in_test * dataset.train_size),
    )
    lines = zip(*(column[np.argsort(rows)].tolist() for column in columns), strict=True)
    write_atomically(path, as_csv([_COLUMNS, *lines]))
