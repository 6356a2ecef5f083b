"""The signals as attacks ask for them: by weights and records, through the run's cache."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.hashing import digest
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader, Round
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import identity_of, initial_weights
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import tables
from cia_cli.signals.matching import Matching
from cia_cli.signals.scorer import Scorer
from cia_cli.signals.scratch import Scratch
from cia_cli.signals.sharing import Signal, scored
from cia_cli.signals.survey import Survey
from cia_cli.tasks.catalogue import task_named

# Raise it when a signal's values change, so that cached ones are not used.
_VERSION = 5
_DIGESTS: WeakKeyDictionary[Loader, str] = WeakKeyDictionary()


class Signals:
    """Each method gives float64 values, one row a record."""

    def __init__(
        self,
        architecture: Architecture,
        runtime: Runtime,
        cache: Cache,
        scratch: Scratch | None = None,
        base: Loader | None = None,
        rounds: int = 1,
    ) -> None:
        self._scratch, self._base, self._rounds = scratch or Scratch(cache.folder), base, rounds
        self._architecture, self._runtime, self._cache = architecture, runtime, cache
        self.tensors_read: set[str] | None = None
        """Those that were singled out to be matched. None if nothing was: all then count."""
        self.task = task_named(architecture.task)

    @cached_property
    def identity(self) -> str:
        """What the values depend on besides the weights and the records."""
        return digest(_VERSION, identity_of(self._architecture), self._runtime.precision)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._architecture, self.identity, self._rounds, self._runtime, self._scratch)

    @property
    def is_adapted(self) -> bool:
        """Whether only an adapter or a head trains, so that a pass is dear for what it gives."""
        return self._scorer.is_adapted

    def base_model(self) -> Weights:
        """A fine-tune's public base. Failing that, the model as its own code makes it."""
        return self._base() if self._base else initial_weights(self._architecture, 0, self._runtime)

    @cached_property
    def embedding(self) -> str | None:
        """The name of the largest table of words that is trained, unless it is the head too."""
        return tables.untied(self._scorer.skeleton, Layout.of(self._architecture).embedding)

    def rows_read(self, model: Weights, records: Records) -> Ints:
        """Records x positions: the rows of that `embedding` that get a gradient, or else -1."""
        assert self.embedding is not None
        network = self._scorer.network(model)
        return tables.rows_read(network, self.embedding, records, self._runtime).numpy()

    def logits(self, model: Weights, records: Records) -> Floats:
        return self._measure(Scorer.logits, model, records).numpy()

    def fresh_logits(self, model: Weights, records: Records) -> Tensor:
        """Computed whatever the cache holds, for a check of the model. The cache gains by it."""
        values = scored(self._scorer, Scorer.logits, records, model=model)
        row_of = {each: row for row, each in enumerate(records.hashes.tolist())}
        self._cache.by_record(
            (Scorer.logits.__name__, self.identity, model),
            records,
            lambda lacking: values[[row_of[each] for each in lacking.hashes.tolist()]],
        )
        return values

    def losses(self, model: Weights, records: Records) -> Floats:
        logits = self._measure(Scorer.logits, model, records)
        return self.task.precise_losses(logits, records.labels).numpy()

    def margins(self, model: Weights, records: Records) -> Floats:
        """Ranks as minus the loss does, without ties. For classes: log p - log(1 - p)."""
        logits = self._measure(Scorer.logits, model, records)
        return self.task.margins(logits, records.labels).numpy()

    def gradient_norms(self, model: Weights, records: Records) -> Floats:
        """Records x layers: the L2 norm of the loss gradient in each layer."""
        return self._measure(Scorer.gradient_norms, model, records).numpy()

    def cosines(self, model: Weights, ends: Sequence[Loader], records: Records) -> Floats:
        """Records x ends: the cosine of the loss gradient at `model` with `model` minus an end."""
        key = list(map(_digest_of, ends))
        return self._measure(Scorer.cosines, model, records, key, ends=ends).double().numpy()

    def matrix_sizes(
        self, model: Weights, ends: Sequence[Loader], own: Records, share: float
    ) -> dict[str, int]:
        """The entries of each tensor that some end changes, less those that no record can reach.

        Only the largest are listed: those that hold that `share` of all, and every embedding.
        """
        self.tensors_read = self.tensors_read or set()
        survey, changed = self.survey(model, own), set[str]()
        for end in (load() for load in ends):
            # Averaging rounds a frozen tensor's last digit.
            unsure = survey.matrices.keys() - changed
            changed |= {n for n in unsure if not torch.allclose(model[n], end[n], 5e-7, atol=0)}
        return survey.largest(share, changed)

    def survey(self, model: Weights, own: Records) -> Survey:
        """The trained `matrices`, a record's `multiplications`, and its `affordable_views`."""
        return self._scorer.survey(model, own)

    def matches(
        self, round: Round, ends: Sequence[Loader], records: Records, how: Matching
    ) -> tuple[Floats, Floats]:
        """How each record's gradient at the `round`'s start lines up with the start minus each end.

        Returns:
            Records x views x metrics x tensors x ends: the product in that metric, over the
            gradient's length. And records x views: that length in the first metric, over all the
            tensors. It is small for a record that the model already fits.
        """
        start, self.tensors_read = round.start(), {*(self.tensors_read or ()), *how.tensors}
        at = how.taken_at() if how.taken_at else start
        models = (round.result, *ends, *([round.start] if how.taken_at else []))
        key = list(map(_digest_of, models)), how.identity
        given = {"start": start, "result": round.result, "ends": ends, "how": how}
        values = self._measure(Scorer.matches, at, records, key, **given).double().numpy()
        shape = (*values.shape[:2], len(how.metrics), len(how.tensors), len(ends))
        return values[..., 1:].reshape(shape), np.exp(values[..., 0])

    def _measure(
        self, signal: Signal, model: Weights, records: Records, *key: object, **given: Any
    ) -> Tensor:
        """The `key` stands for all that is `given`."""
        compute = partial(scored, self._scorer, signal, model=model, **given)
        return self._cache.by_record(
            (signal.__name__, self.identity, model, *key), records, compute
        )


def _digest_of(load: Loader) -> str:
    """Each attack asks for it, and so does each point of the plot by round."""
    if not isinstance(load, partial):  # Those of a run are, and what they load never changes.
        return digest(load())
    if load not in _DIGESTS:
        _DIGESTS[load] = digest(load())
    return _DIGESTS[load]
