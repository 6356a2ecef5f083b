"""What an estimator itself can show about the premises, and a table of its outputs cannot."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import listed
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.clones import Clones, NotCloned

# Where scikit-learn keeps training records: in neighbours, kernels and imputers.
_STORES = {"_fit_X", "support_vectors_", "X_train_", "X_fit_", "X_", "component_indices_"}
# A word that one member alone has gives that member away.
_STORES |= {"vocabulary_"}
_METHODS = ("fit", "predict", "predict_proba")
# Of the gap to clones of other records. Rounding stays below it, and a few other members do not.
_SAME = 1e-4


def stored_records(estimator: Any) -> Iterator[Premise]:
    """No attack on the outputs measures what its holder can simply read."""
    found, seen, waiting = set(), set(), [estimator]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list | tuple):
            waiting += part
        elif isinstance(part, dict):
            waiting += part.values()
        elif any(hasattr(part, name) for name in _METHODS) and not isinstance(part, type):
            held = getattr(part, "__dict__", {})
            if any(held.get(name) is not None for name in _STORES):
                found.add(type(part).__name__)
            waiting += held.values()
    if found:
        cause = (
            f"{listed(sorted(found))} stores training records or their words, for anyone to read"
        )
        remedy = (
            "Release a model of another kind. If only its outputs are released, audit a table of "
            "them with --predictions."
        )
        yield Premise.of("view", "open", cause, remedy)


def reproduced(clones: Clones, members: int, audited: Floats, others: Floats) -> Iterator[Premise]:
    """`others` are the outputs of clones that trained on other records than just the `members`."""
    with suppress(NotCloned):
        gap = abs(clones.outputs(np.arange(members)) - audited).mean()
        if gap < _SAME * abs(others - audited).mean():
            cause = "a clone that was trained on just these members gives the same outputs"
            yield Premise.of("members", "known", cause)
