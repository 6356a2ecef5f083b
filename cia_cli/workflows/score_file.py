"""`--scores`: one CSV row for each evaluated record."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.files import replaceable_file, spreadsheet_text, write_atomically
from cia_cli.core.truth import NOBODY
from cia_cli.evaluation.case import Target

_COLUMNS = ("record", "member", "owner", "score", "flagged", "guess", "label", "part", "row")


@dataclass(frozen=True)
class ScoreFile:
    path: Path

    @classmethod
    def at(cls, path: str | Path | None) -> "ScoreFile | None":
        if path is None:
            return None
        return cls(replaceable_file(path, "--scores", "a file of scores", ",".join(_COLUMNS[:6])))

    def write(
        self, target: Target, rows: Ints, scores: Floats, flagged: Flags, guess: Ints | None = None
    ) -> None:
        dataset, truth = target.dataset, target.truth
        names = dict.fromkeys((NOBODY, len(truth.clients)), "")
        names |= dict(enumerate(map(spreadsheet_text, truth.clients)))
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
                    spreadsheet_text(dataset.classes[labels[record]]),
                    "test" if in_test else "train",
                    record - dataset.train_size if in_test else record,
                )
            )
        write_atomically(self.path, content.getvalue().encode())
