"""Counts the records that are sent back through a network, and how many of those differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch

from cia_cli.base.hashing import digest
from cia_cli.signals.backward import Pass


@dataclass
class Passes:
    made: int = 0
    distinct: set = field(default_factory=set)
    """Pairs of a model and a record."""

    def __str__(self) -> str:
        ratio = self.made / max(len(self.distinct), 1)
        return f"{self.made:,} backward passes, {len(self.distinct):,} distinct: {ratio:.3f} times"


@contextmanager
def counted() -> Iterator[Passes]:
    """Probes count, and so does a second backward pass after the same forward one."""
    passes, send_back = Passes(), Pass._sent_back

    def sent_back(self: Pass, uses: list, sent: torch.Tensor) -> dict:
        samples = [each.flatten()[:256] for each in self.network.state_dict().values()]
        model, batch = digest(samples), self._batch.to(torch.device("cpu"))
        passes.made += len(batch)
        passes.distinct |= {(model, each) for each in batch.hashes.tolist()}
        return send_back(self, uses, sent)

    with patch.object(Pass, "_sent_back", sent_back):
        yield passes
