"""The signals as attacks ask for them: by weights and records, through the run's cache."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
from torch import Tensor, nn

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.hashing import digest
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader, Round
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build, identity_of, initial_weights, skeleton
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import gradients, matching, outputs, tables
from cia_cli.signals.matching import Matching
from cia_cli.signals.passes import Passes, Scratch, is_adapted
from cia_cli.signals.whitening import OwnMoments
from cia_cli.tasks.catalogue import task_named

# Raise it when a signal's values change, so that cached ones are not used.
_VERSION = 3

_Signal = Callable[[nn.Module, Records, Runtime], Tensor]


class Signals:
    """Each method gives float64 values, one row a record."""

    def __init__(
        self,
        architecture: Architecture,
        runtime: Runtime,
        cache: Cache,
        scratch: Scratch | None = None,
        base: Loader | None = None,
    ) -> None:
        self._scratch, self._base = scratch or Scratch(cache.folder), base
        self._architecture, self._runtime, self._cache = architecture, runtime, cache
        self.tensors_read: set[str] | None = None
        """Those that were singled out to be matched. None if nothing was: all then count."""
        self.task = task_named(architecture.task)

    @cached_property
    def identity(self) -> str:
        """What the values depend on besides the weights and the records."""
        return digest(_VERSION, identity_of(self._architecture), self._runtime.precision)

    @cached_property
    def is_adapted(self) -> bool:
        """Whether only an adapter or a head trains. Gradients are then taken once, and kept."""
        return is_adapted(skeleton(self._architecture))

    def base_model(self) -> Weights:
        """A fine-tune's public base. Failing that, the model as its own code makes it."""
        return self._base() if self._base else initial_weights(self._architecture, 0, self._runtime)

    @cached_property
    def embedding(self) -> str | None:
        """The name of the largest table of words that is trained, unless it is the head too."""
        return tables.untied(skeleton(self._architecture), Layout.of(self._architecture).embedding)

    def rows_read(self, model: Weights, records: Records) -> Ints:
        """Records x positions: the rows of that `embedding` that get a gradient, or else -1."""
        assert self.embedding is not None
        return tables.rows_read(
            self._network(model), self.embedding, records, self._runtime
        ).numpy()

    def logits(self, model: Weights, records: Records) -> Floats:
        return self._measure(outputs.logits, model, records).numpy()

    def fresh_logits(self, model: Weights, records: Records) -> Tensor:
        """Computed whatever the cache holds, for a check of the model. The cache gains by it."""
        values = outputs.logits(self._network(model), records, self._runtime)
        row_of = {each: row for row, each in enumerate(records.hashes.tolist())}
        self._cache.by_record(
            (outputs.logits.__name__, self.identity, model),
            records,
            lambda lacking: values[[row_of[each] for each in lacking.hashes.tolist()]],
        )
        return values

    def losses(self, model: Weights, records: Records) -> Floats:
        logits = self._measure(outputs.logits, model, records)
        return self.task.precise_losses(logits, records.labels).numpy()

    def margins(self, model: Weights, records: Records) -> Floats:
        """Ranks as minus the loss does, without ties. For classes: log p - log(1 - p)."""
        logits = self._measure(outputs.logits, model, records)
        return self.task.margins(logits, records.labels).numpy()

    def gradient_norms(self, model: Weights, records: Records) -> Floats:
        """Records x layers: the L2 norm of the loss gradient in each layer."""
        return self._measure(gradients.gradient_norms, model, records).numpy()

    def cosines(self, model: Weights, ends: Sequence[Loader], records: Records) -> Floats:
        """Records x ends: the cosine of the loss gradient at `model` with `model` minus an end."""
        signal = partial(gradients.cosines, start=model, ends=ends)
        key = ("cosines", [digest(end()) for end in ends])
        return self._measure(self._by_passes(signal, model), model, records, key).double().numpy()

    def matrix_sizes(
        self, model: Weights, ends: Sequence[Loader], own: Records, share: float
    ) -> dict[str, int]:
        """The entries of each tensor that some end changes, less those that no record can reach.

        Only the largest are listed: those that hold that `share` of all, and every embedding.
        """
        self.tensors_read = self.tensors_read or set()
        passes = Passes(self._network(model), self._runtime)
        return matching.largest_tensors(passes, own, model, ends, share)

    def matches(
        self, round: Round, ends: Sequence[Loader], records: Records, how: Matching
    ) -> tuple[Floats, Floats]:
        """How each record's gradient at the `round`'s start lines up with the start minus each end.

        Returns:
            Records x views x metrics x tensors x ends: the product in that metric, over the
            gradient's length. And records x views: the size of the error at the model's outputs.
        """
        start, self.tensors_read = round.start(), {*(self.tensors_read or ()), *how.tensors}

        def signal(passes: Passes, lacking: Records) -> Tensor:
            moments = how.fitted_at and self._moments_at(how.fitted_at(), how)
            if how.deflated:
                self._runtime.hasten(passes.network)
            # A file of its own, which goes as soon as these records are scored.
            given = round.result, ends, how, moments, Scratch(self._cache.folder)
            return matching.matches(passes, lacking, start, *given)

        at = how.taken_at() if how.taken_at else start
        models = (round.result, *ends, *([round.start] if how.taken_at else []))
        key = ("matches", [digest(load()) for load in models], how.identity)
        by_passes = self._by_passes(signal, None if how.deflated else at)
        values = self._measure(by_passes, at, records, key).double().numpy()
        shape = (*values.shape[:2], len(how.metrics), len(how.tensors), len(ends))
        return values[..., 1:].reshape(shape), np.exp(values[..., 0])

    def _network(self, model: Weights) -> nn.Module:
        return build(self._architecture, model, self._runtime)

    def _moments_at(self, model: Weights, how: Matching) -> dict[str, OwnMoments]:
        def compute() -> dict[str, OwnMoments]:
            return matching.lasting_moments(self._network(model), how, self._runtime)

        key = digest(self.identity, model, how.own.fingerprint, how.tensors, list(how.views))
        return self._scratch.once(key, compute)

    def _by_passes(
        self, signal: Callable[[Passes, Records], Tensor], model: Weights | None
    ) -> _Signal:
        """An adapter's gradients at that `model` are kept for other attacks."""
        keeps = model is not None and self.is_adapted
        kept = (self._scratch, digest(self.identity, model)) if keeps else (None, "")
        return lambda network, records, runtime: signal(Passes(network, runtime, *kept), records)

    def _measure(
        self, signal: _Signal, model: Weights, records: Records, name: object = None
    ) -> Tensor:
        def compute(lacking: Records) -> Tensor:
            return signal(self._network(model), lacking, self._runtime)

        key = (name or signal.__name__, self.identity, model)
        return self._cache.by_record(key, records, compute)
