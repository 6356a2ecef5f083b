"""`Recorder`: writes a run folder from any training loop."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from cia_cli.base.files import user_path
from cia_cli.base.references import anchored
from cia_cli.core.stream import Round, Update, held
from cia_cli.core.weights import Weights, size_in_bytes
from cia_cli.recording import parts
from cia_cli.recording.weights import ModelLike, as_weights
from cia_cli.runs.catalogue import reserve_run_folder, unused_name
from cia_cli.runs.manifest import last_number, round_folder
from cia_cli.runs.writer import RunWriter, create_run, new_manifest, reopen_run
from cia_cli.schema.manifest import Recording, UpdateKind, UpdateStage

_log = logging.getLogger("cia")
_MOST_PROBLEMS = 10
# A file's header: each tensor's name, type and shape.
_HEADER_BYTES = 200


@dataclass
class _OpenRound:
    start: Weights
    participants: dict[str, None] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    size: int = 0


class Recorder(AbstractContextManager["Recorder"]):
    """Records your own federated training as a run that can be audited.

    In each round, call `start_round`, then `add_update` for each client, and then `end_round`.
    Use it in a `with` block, or call `close` at the end.

    It copies what it is given at once, draws no random number, and never raises. What it could not
    do is logged, listed in `problems`, and repeated by every audit of the run.

    `out` is the run's folder, and `source` the words by which a report names the training.
    `model` and `preprocess` name your code as `package.module:name` or `path.py:name`; they are
    only written down. The run takes at most `budget_gb` of disk: past that, the oldest updates go
    first, and then the oldest rounds.
    """

    def __init__(
        self,
        out: str | Path | None = None,
        *,
        model: str | None = None,
        preprocess: str | None = None,
        budget_gb: float = 10,
        source: str = "a training loop",
    ) -> None:
        self.folder: Path | None = None
        """The run. If `out` was taken, a folder beside it; None if none could be made."""
        self.problems: list[str] = []
        self._number, self._resources = 0, ExitStack()
        self._writer: RunWriter | None = None
        self._round: _OpenRound | None = None
        self._latest: Weights = {}
        self._steady: Weights = {}
        with looking_on(self, "Nothing is recorded"):
            self._budget = int(budget_gb * 1e9)
            code = [each and anchored(each) for each in (model, preprocess)]
            recording = Recording(source=source, model=code[0], preprocess=code[1])
            manifest = new_manifest(recording=recording)
            folder = reserve_run_folder("recorded") if out is None else unused_name(user_path(out))
            self._writer = self._resources.enter_context(create_run(folder.absolute(), manifest))
            self.folder = folder.absolute()
            if out is not None and folder != user_path(out):
                _log.warning("cia: %s is taken, so this training is recorded in %s", out, folder)

    def start_round(self, model: ModelLike) -> None:
        """`model` is the global model that the clients are about to get."""
        self._number, self._round = self._number + 1, None
        with looking_on(self, f"Round {self._number} is not recorded"):
            if self.folder and not self._writer:
                # Training goes on after `close`, as when a strategy is started a second time.
                self._writer = self._resources.enter_context(reopen_run(self.folder))
                self._amend(rounds=None)
            if self._writer:
                self._round = _OpenRound(parts.completed(self._latest, as_weights(model)))

    def add_update(
        self,
        client: str | int,
        model: ModelLike | None = None,
        *,
        count: float = 1,
        kind: UpdateKind = "weights",
        stage: UpdateStage = "after_defence",
    ) -> None:
        """What the server got from the `client`, whose weight in the mean is `count`.

        `model` is its local model, with `kind="difference"` that minus the global one, and with
        `kind="gradient"` its gradients. It may hold only some of the tensors. Leave it out if the
        server never sees it. `count` is mostly a number of records, and may be a fraction.
        `stage="before_defence"`: the server will clip it.
        """
        with looking_on(self, f"An update of round {self._number} is not recorded"):
            if not (round := self._open_round()):
                return
            if (name := str(client)) in round.participants:
                raise ValueError(f"there are two from the client {name}")
            round.participants[name] = None
            if model is None:
                return
            if kind not in get_args(UpdateKind) or stage not in get_args(UpdateStage):
                raise ValueError(f"kind={kind!r} or stage={stage!r} is not known")
            if not 0 <= (count := float(count)) < math.inf:
                raise ValueError(f"its count is {count}")
            weights = parts.named_as(round.start, as_weights(model))
            weights = parts.changes_only(round.start, weights, kind)
            round.size += _file_size(weights)
            # Past the budget it will not be stored, so it need not be held.
            load = held(weights if round.size <= self._budget else {})
            count = int(count) if count.is_integer() else count
            round.updates.append(Update(name, count, load, kind, stage))

    def end_round(self, model: ModelLike, *, accuracy: float | None = None) -> None:
        """`model` is the new global model, as the clients will get it. `accuracy` is reported."""
        with looking_on(self, f"Round {self._number} is not recorded"):
            if round := self._open_round():
                self._round = None
                self._store(round, as_weights(model))
        if accuracy is not None:
            self.report_accuracy(accuracy)

    def report_accuracy(self, accuracy: float) -> None:
        """The latest global model's `accuracy`, from 0 to 1, on records that did not train it.

        An audit that measures another figure gives no verdict, since it feeds the model wrongly.
        """
        with looking_on(self, "An accuracy is not recorded"):
            if not 0 <= float(accuracy) <= 1:
                raise ValueError("it is not between 0 and 1")
            if self._writer and 0 < last_number(self._writer.markers) == self._number:
                self._writer.amend_marker(-1, accuracy=float(accuracy))

    def note_problem(self, problem: str) -> None:
        """Has every audit of the run repeat `problem`, a sentence on what the recording lacks."""
        if problem in self.problems or len(self.problems) >= _MOST_PROBLEMS:
            return
        self.problems.append(problem)
        _log.warning("cia: %s", problem)
        with suppress(Exception):
            self._amend()

    def close(self) -> None:
        with looking_on(self, "The recording is not closed"), self._resources:
            if self._writer and (last := last_number(self._writer.markers)):
                if last < self._number:
                    self.problems.append(
                        f"The recording ends with round {last} of {self._number}, so the final "
                        "model is not audited."
                    )
                self._amend(rounds=last)
        self._writer = self._round = None
        self._steady = {}

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_round(self) -> _OpenRound | None:
        if self._writer and not self._number:
            raise ValueError("start_round has not been called")
        return self._round

    def _store(self, round: _OpenRound, result: Weights) -> None:
        assert self._writer is not None
        start = round.start
        result = parts.completed(start, parts.named_as(start, result))
        all_seen = len(round.updates) == len(round.participants) and round.size <= self._budget
        seen = round.updates if all_seen else ()
        steady = self._steady = parts.unmoved(self._steady, start, result, seen)
        start, result = start | steady, result | steady
        self._latest = result
        if not any(update.count for update in round.updates):
            round.updates = [replace(update, count=1) for update in round.updates]
        models = _file_size(start) + _file_size(result)
        if models > self._budget:
            raise ValueError(f"two models take {models / 1e9:.2g} GB, more than budget_gb")
        # A stored round's two models stay until the new round's are in place.
        fits = 2 * models + round.size <= self._budget
        self._writer.shrink(self._budget - models - fits * round.size)
        names, updates = tuple(round.participants), tuple(round.updates)
        stored = Round(self._number, held(start), held(result), names, updates)
        try:
            self._writer.append(stored, None, names if fits else ())
        except OSError:
            # On a full disk, the training needs that space more.
            shutil.rmtree(self._writer.folder / round_folder(self._number), ignore_errors=True)
            raise
        self._writer.shrink(self._budget)

    def _amend(self, **changes: object) -> None:
        if self._writer and (recording := self._writer.manifest.recording):
            recording = recording.model_copy(update={"problems": tuple(self.problems)})
            self._writer.amend(recording=recording, **changes)


class OpenEndedRecorder(Recorder):
    """For a server that never says that it has ended. Between rounds, the run is complete."""

    def start_round(self, model: ModelLike) -> None:
        with looking_on(self, "The recording is not marked as under way"):
            self._amend(rounds=None)
        super().start_round(model)

    def end_round(self, model: ModelLike, *, accuracy: float | None = None) -> None:
        super().end_round(model, accuracy=accuracy)
        with looking_on(self, "The recording is not closed"):
            if self._writer and last_number(self._writer.markers) == self._number:
                self._amend(rounds=self._number)


class SortingRecorder(Recorder):
    """For updates that come as they arrive. Who is the first client must not depend on chance."""

    def _store(self, round: _OpenRound, result: Weights) -> None:
        round.participants = dict.fromkeys(sorted(round.participants))
        round.updates.sort(key=lambda update: update.client)
        super()._store(round, result)


@contextmanager
def looking_on(recorder: Recorder, loss: str = "Part of a round is not recorded") -> Iterator[None]:
    """A failure in the block is written down after the `loss`, and does not reach the training."""
    try:
        yield
    except Exception as error:
        reason = repr(error) if isinstance(error, KeyError) else str(error).rstrip(".")
        recorder.note_problem(f"{loss}: {reason or type(error).__name__}.")


def _file_size(weights: Weights) -> int:
    return size_in_bytes(weights) + _HEADER_BYTES * len(weights)
