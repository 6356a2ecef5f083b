"""`--scores`: one CSV row for each evaluated record."""

import csv
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cia_cli.arrays import Flags, Floats, Ints
from cia_cli.attacks.target import Target
from cia_cli.data.truth import NOBODY
from cia_cli.errors import InputError
from cia_cli.files import user_path, write_atomically

_COLUMNS = ("record", "member", "owner", "score", "flagged", "guess", "label", "part", "row")


@dataclass(frozen=True)
class ScoreFile:
    path: Path

    @classmethod
    def at(cls, path: str | Path | None) -> "ScoreFile | None":
        """Checks the path before the work, which may be long, begins."""
        if path is None:
            return None
        path = user_path(path)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise InputError(
                f"The folder of --scores {path} does not exist, or cannot be written to.",
                "Make it, or give another path.",
            )
        if path.exists() and not _replaceable(path):
            raise InputError(
                f"--scores {path} exists and is not a file of scores.",
                "Give another path, so that it is not overwritten.",
            )
        return cls(path)

    def write(
        self, target: Target, rows: Ints, scores: Floats, flagged: Flags, guess: Ints | None = None
    ) -> None:
        dataset, truth = target.dataset, target.truth
        names = {NOBODY: ""} | dict(enumerate(map(_as_text, truth.clients)))
        labels = dataset.records.labels.numpy()
        content = io.StringIO()
        writer = csv.writer(content)
        writer.writerow(_COLUMNS)
        for place in np.argsort(rows):
            record = rows[place]
            in_test = record >= dataset.train_size
            writer.writerow(
                (
                    record,
                    int(truth.owner[record] != NOBODY),
                    names[truth.owner[record]],
                    float(scores[place]),
                    int(flagged[place]),
                    "" if guess is None else names[guess[place]],
                    _as_text(dataset.classes[labels[record]]),
                    "test" if in_test else "train",
                    record - dataset.train_size if in_test else record,
                )
            )
        write_atomically(self.path, content.getvalue().encode())


def _replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    header = ",".join(_COLUMNS[:6]).encode()
    with path.open("rb") as file:
        return file.read(len(header)) in (header, b"")


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else name
