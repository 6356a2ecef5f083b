"""Under `accelerate launch`, every process scores a part of the records."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from cia_cli.base.parallel import team
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import held
from cia_cli.signals.batches import in_order
from cia_cli.signals.matching import Matching
from cia_cli.signals.scorer import Scorer
from cia_cli.signals.scratch import Scratch

Signal = Callable[..., Tensor]
"""A method of `Scorer`, which takes the records first."""

_FEWEST_EACH = 16


def scored(scorer: Scorer, signal: Signal, records: Records, **given: Any) -> Tensor:
    """A record always goes to the same process, which has kept its gradient."""
    if team.size() == 1 or len(records) < _FEWEST_EACH * team.size():
        return _here(scorer, signal, records, given)
    homes = records.hashes.view(np.uint32)[::4] % team.size()
    places = [rows for n in range(team.size()) if len(rows := np.flatnonzero(homes == n))]
    about = scorer.architecture, scorer.identity, scorer.rounds
    _in_use[:] = [scorer]
    try:
        work = partial(_part, about, signal, {name: _loaded(each) for name, each in given.items()})
        parts = team.share(work, (records[rows] for rows in places), scorer.runtime)
        return in_order(list(zip(places, parts, strict=True)))
    finally:
        _in_use.clear()


_in_use: list[Scorer] = []
"""The first process's own, which cannot travel."""


def _part(about: Any, signal: Signal, given: Any, records: Records, runtime: Runtime) -> Tensor:
    architecture, identity, rounds = about
    theirs = _in_use or [Scorer(architecture, identity, rounds, runtime, _scratch())]
    return _here(theirs[0], signal, records, given)


@cache
def _scratch() -> Scratch:
    return Scratch(None)


def _here(scorer: Scorer, signal: Signal, records: Records, given: dict[str, Any]) -> Tensor:
    with scorer.fast_products():
        return signal(scorer, records, **given)


def _loaded(given: Any) -> Any:
    """Another machine need not have the run, so its loaders are replaced by what they load."""
    if isinstance(given, Matching):
        return replace(given, taken_at=None)
    if isinstance(given, list | tuple):
        return list(map(_loaded, given))
    return held(given()) if callable(given) else given
