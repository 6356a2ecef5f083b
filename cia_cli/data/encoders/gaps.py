"""A masked language model's records: nothing is hidden, and each token that may be has a label."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cia_cli.core.records import IGNORED
from cia_cli.data.encoders.token_rows import IDS
from cia_cli.data.table import Table


@dataclass(frozen=True)
class Gaps:
    plain: Callable[[Table], dict[str, torch.Tensor]]
    special: tuple[int, ...]
    """The tokens that trainers never hide."""

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        made = self.plain(table)
        labels = made.get("labels", made[IDS])
        # Rows that were masked beforehand get their words back, and keep their choice of them.
        tokens = labels.where(labels != IGNORED, made[IDS])
        labels = labels.masked_fill(torch.isin(labels, torch.tensor(self.special)), IGNORED)
        return made | {IDS: tokens, "labels": labels}
