"""The processes of `accelerate launch`. The first runs the command, and the others serve it.

So only one process reads the command line, prints and writes. Work and results travel between
the processes of one launch as pickles; none comes from a file.
"""

import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from cia_cli.base.errors import WorkerError
from cia_cli.base.references import import_file, trust
from cia_cli.base.runtime import Runtime, process_state
from cia_cli.base.settings import RuntimeOptions

T = TypeVar("T")
R = TypeVar("R")

# The others wait for as long as the first has work that it does not share.
_PATIENCE = timedelta(days=30)


@dataclass
class _Team:
    group: Any = None
    size: int = 1


_team = _Team()


def size() -> int:
    """How many processes can take work now. Work inside shared work is not shared again."""
    return _team.size


@contextmanager
def launched() -> Iterator[bool]:
    """Yields whether this process is the first. Another has by then served to the end."""
    state = process_state()
    _team.group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    if not state.is_main_process:
        # The first process answers Ctrl-C, and then dismisses the others.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with suppress(WorkerError), redirect_stdout(sys.stderr):
            _serve()
        yield False
        return
    # The launcher sends this when another process has died.
    signal.signal(signal.SIGTERM, _stopped)
    _team.size = state.num_processes
    try:
        yield True
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for rank in range(1, _team.size):
            with suppress(WorkerError):
                _send(None, rank)


def share(function: Callable[[T, Runtime], R], items: Iterable[T], runtime: Runtime) -> Iterator[R]:
    """One item for each process at a time. Each calls `function` with a runtime of its own."""
    remaining, processes = iter(items), _team.size
    while wave := list(islice(remaining, processes)):
        # If this is cut short, the others are at work and cannot be dismissed. They end with it.
        _team.size = 1
        for rank, item in enumerate(wave[1:], start=1):
            work = cloudpickle.dumps((function, item))
            _send((trust, runtime.options, work), rank)
        outcomes = [_attempt(function, wave[0], runtime), *map(_receive, range(1, len(wave)))]
        _team.size = processes
        for result, error in outcomes:
            if error:
                raise error
            yield result


def _serve() -> None:
    while order := _receive(0):
        theirs, options, work = order
        vars(trust).update(vars(theirs))
        _send(_attempt(_unpack_and_call, work, options), 0)


def _unpack_and_call(work: bytes, options: RuntimeOptions) -> Any:
    for file in trust.plugins:
        # The first process has already named a plugin that does not load.
        with suppress(Exception, SystemExit):
            import_file(file)
    function, item = pickle.loads(work)
    return function(item, Runtime.create(options))


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except WorkerError:
        raise
    except Exception as error:
        return None, error


def _send(message: object, rank: int) -> None:
    try:
        dist.send_object_list([message], rank, group=_team.group)
    except RuntimeError as error:
        raise WorkerError from error


def _receive(rank: int) -> Any:
    box = [None]
    try:
        dist.recv_object_list(box, rank, group=_team.group)
    except RuntimeError as error:
        raise WorkerError from error
    return box[0]


def _stopped(number: int, frame: object) -> None:
    _team.size = 1
    raise WorkerError
