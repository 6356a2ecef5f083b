"""One-thread workers on one machine. Small models train faster so than with all threads on each.

They are forked, so they inherit the work, the user's code included, and only results are sent.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from cia_cli.base.errors import WorkerError

T = TypeVar("T")
R = TypeVar("R")

AVAILABLE = sys.platform == "linux"
"""Elsewhere, forking is missing or is unsafe with the system's libraries."""

_PR_SET_PDEATHSIG = 1
_work: tuple[Callable[[Any], Any], Sequence[Any]]


def in_forks(function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _begin, (function, items, os.getpid()))
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            results = pool.map(_one, range(len(items)))
        yield from map(pickle.loads, results)
    except BrokenProcessPool as error:
        raise WorkerError from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _begin(function: Callable[[Any], Any], items: Sequence[Any], parent: int) -> None:
    import torch

    global _work
    _work = function, items
    # A worker that outlived a killed parent would go on holding the run's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The display's thread may have held the lock of these at the fork.
    sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    torch.set_num_threads(1)


def _one(place: int) -> bytes:
    function, items = _work
    # As bytes: torch would send tensors through shared memory, of which containers have little.
    return pickle.dumps(function(items[place]))
