"""Clones of an estimator, trained on members and non-members alike, as its reference models.

Each record is dealt to some of the clones by lot. The others are its references, and those that got
it are its insiders. Nothing here knows which records are members, so neither kind can tell.
"""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils import _safe_indexing

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.hashing import derive_rng
from cia_cli.base.progress import Listener, Note, roughly, track
from cia_cli.sources.asking import Asking

# Each record needs some clones that did not train on it, however few the non-members are.
_MOST_TRAINED = 0.8
_FAILURES_TO_GIVE_UP, _WORTH_SAYING = 4, 120


class NotCloned(Exception):  # noqa: N818
    """Its text goes into the report. The cause may quote a record, and does not."""


@dataclass(frozen=True)
class Clones:
    estimator: Any
    asking: Asking
    inputs: Any
    labels: Any
    usable: Flags
    """The rows that can be trained on: those of a class that the estimator has."""

    def outputs(self, rows: Ints, seed: int | None = None) -> Floats:
        """Of a clone trained on those `rows`, for all. With no `seed` it keeps the estimator's."""
        with warnings.catch_warnings(action="ignore"):
            model, rows = _unfitted(self.estimator, seed), rows[self.usable[rows]]
            try:
                model.fit(_safe_indexing(self.inputs, rows), self.labels[rows])
                return self.asking.outputs(model, self.inputs, len(self.labels))
            except Exception as error:
                raise NotCloned(f"its clones fail with {type(error).__name__}") from error

    def cross_fitted(
        self, order: Ints, units: Ints, size: int, count: int, seed: int, listener: Listener
    ) -> tuple[Floats, Floats]:
        """Records x references x outputs, and the same for the insiders.

        `count` clones train on about `size` records each. Rows of one of the `units` stay together.
        The `order` of the rows and the numbers of the units must not follow membership.
        """
        rng, many = derive_rng(seed, "clones"), units.max() + 1
        each = min(size / len(order) * count, _MOST_TRAINED * count, count - 1)
        places = rng.random((many, count)).argsort(axis=1)
        dealt = (places < np.floor(each + rng.random((many, 1))))[units]
        said, failures, began = {}, 0, time.perf_counter()
        for n in track(range(count), "Training clones of the estimator", count, listener):
            try:
                rows = rng.permutation(order[dealt[order, n]])
                said[n] = self.outputs(rows, int(rng.integers(2**31)))
            except NotCloned:
                # One may fail for lack of a rare class, and the others will do.
                if (failures := failures + 1) >= min(_FAILURES_TO_GIVE_UP, count) and not said:
                    raise
            if n == 0 and (seconds := (time.perf_counter() - began) * count) > _WORTH_SAYING:
                wait = f"Estimated time: about {roughly(seconds)} to train {count} clones."
                listener(Note(f"{wait} The setting shadows.count chooses their number."))
        dealt, outputs = dealt[:, list(said)], np.stack(list(said.values()), axis=1)
        if dealt.all(axis=1).any():
            raise NotCloned(f"{failures} of its {count} clones fail")
        return _of(~dealt, outputs), _of(dealt, outputs)


def _of(chosen: Flags, outputs: Floats) -> Floats:
    """For each record the outputs of its `chosen` clones, as many as every record has."""
    places = np.argsort(~chosen, axis=1, kind="stable")[:, : chosen.sum(axis=1).min()]
    return np.take_along_axis(outputs, places[:, :, None], axis=1)


def _unfitted(estimator: Any, seed: int | None) -> Any:
    """A search stands for the estimator that it chose, also as a step of a pipeline."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    try:
        model = clone(estimator)
        # A frozen part is not copied, and has met the members.
        parts = model, *model.get_params().values()
        if model is estimator or any(isinstance(part, FrozenEstimator) for part in parts):
            raise NotCloned("it has a part that cannot be trained afresh")
        for name, part in estimator.get_params().items():
            if hasattr(part, "best_estimator_"):
                model.set_params(**{name: clone(part.best_estimator_)})
        if changes := dict(_changes(model.get_params(), seed)):
            model.set_params(**changes)
    except NotCloned:
        raise
    except Exception as error:
        raise NotCloned("it cannot be cloned") from error
    return model


def _changes(parameters: dict[str, Any], seed: int | None) -> Iterator[tuple[str, Any]]:
    for name, value in parameters.items():
        last = name.rpartition("__")[2]
        if last == "random_state" and seed is not None:
            yield name, seed
        elif last == "memory":  # A pipeline would write the records into the user's cache.
            yield name, None
        # A clone is asked about categories that its own records lacked.
        elif isinstance(value, OneHotEncoder) and value.handle_unknown == "error":
            yield f"{name}__handle_unknown", "ignore"
        elif isinstance(value, OrdinalEncoder) and value.handle_unknown == "error":
            yield f"{name}__handle_unknown", "use_encoded_value"
            yield f"{name}__unknown_value", -1
