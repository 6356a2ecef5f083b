"""What an attack is handed where there is no model, but a table of what models said."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cia_cli.base.errors import NotApplicableError
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.signals import outputs
from cia_cli.signals.cached import Signals
from cia_cli.threat.context import AttackContext
from cia_cli.training.shadows import Shadow


def listed_model(place: int) -> Weights:
    """Stands for that model of the table: 0 is the audited one, and the references follow."""
    return {"place": torch.tensor([place])}


class ListedSignals(Signals):
    """Looks the outputs up. The records' inputs are records x models x outputs."""

    def _measure(
        self, signal: Callable[..., Any], model: Weights, records: Records, name: object = None
    ) -> torch.Tensor:
        if signal is not outputs.logits:
            raise NotApplicableError(
                "It needs the model's weights.", "Audit the model itself with --weights."
            )
        return records.stored[:, int(model["place"])].clone()


@dataclass(frozen=True)
class PredictionsContext(AttackContext):
    _references: int

    def references(self) -> list[Weights]:
        return [listed_model(1 + place) for place in range(self._references)]

    def shadows(self) -> Iterator[Shadow]:
        rows = np.arange(len(self.own_records))
        return (Shadow(model, rows[:0], rows) for model in self.references())
