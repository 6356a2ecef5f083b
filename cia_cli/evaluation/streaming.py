"""Feeds the rounds to one attack, and keeps what it concludes at each checkpoint.

A run of thousands of rounds stores few of them. So an attack listens while the run is trained, and
its conclusions go into the run's cache. Failing that, the training is played again from its seed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError, WorkerError
from cia_cli.base.hashing import digest
from cia_cli.base.progress import Listener, Note
from cia_cli.core.cache import Cache, Tensors
from cia_cli.core.stream import Round
from cia_cli.core.weights import Weights
from cia_cli.evaluation.seat import Listening, Seat
from cia_cli.federation.plan import Plan
from cia_cli.federation.simulation import play
from cia_cli.federation.train import Watch
from cia_cli.runs.manifest import metrics_by_round
from cia_cli.runs.reader import Run
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.manifest import Metrics, RoundMarker
from cia_cli.schema.profile import options_for, training_settings
from cia_cli.schema.specs import EmbeddingAttack
from cia_cli.threat.observation import observe
from cia_cli.threat.runner import blamed_on, checked

# Raise it when observations change, so that cached conclusions are not used.
_VERSION = 1


@dataclass(frozen=True)
class Heard:
    tensors: Tensors = field(default_factory=dict)

    @property
    def checkpoints(self) -> list[int]:
        return sorted(int(key.split()[1]) for key in self.tensors if key.startswith("scores "))

    def scores(self, checkpoint: int | None = None) -> Floats:
        """As of the last checkpoint up to that round."""
        earlier = [n for n in self.checkpoints if checkpoint is None or n <= checkpoint]
        if not earlier:
            raise NotApplicableError("No round of the others was observed.", "Train for longer.")
        return self.tensors[f"scores {earlier[-1]}"].numpy()

    @property
    def rounds(self) -> Ints:
        """Those observed."""
        return self.tensors["rounds"].numpy()

    @property
    def word_weights(self) -> Floats | None:
        return self.tensors["words"].numpy() if "words" in self.tensors else None

    @property
    def is_exact(self) -> bool:
        """Whether the rounds were the run's own, to the last digit."""
        return "inexact" not in self.tensors


Report = Callable[[Seat, Heard, dict[int, Metrics]], None]
"""Called at each checkpoint, with the metrics of the stored rounds so far."""


class Eavesdropper:
    def __init__(self, seat: Seat, spec: Listening, report: Report | None = None) -> None:
        self.seat, self.spec, self.report, self.heard = seat, spec, report, Heard()
        self._observer, self._checkpoints = seat.observer(spec), seat.checkpoints
        self._rounds: list[int] = []
        self._starts: dict[int, Weights] = {}

    def __call__(self, round: Round, markers: Sequence[RoundMarker]) -> None:
        seat, before = self.seat, self._starts.get(round.number - 1)
        observation = observe(round, seat.client, seat.rules, before, seat.received)
        self._starts = {round.number: observation.model}
        if observation.others and round.number > self.seat.warm_up(self.spec):
            with blamed_on(self.spec):
                self._observer.observe(observation)
            self._rounds.append(round.number)
        if round.number in self._checkpoints and self._rounds:
            self._conclude(round.number)
            if self.report:
                self.report(self.seat, self.heard, metrics_by_round(markers))

    def _conclude(self, number: int) -> None:
        with blamed_on(self.spec):
            conclusion, tensors = self._observer.conclude(), self.heard.tensors
        if isinstance(self.spec, EmbeddingAttack):
            scores = checked(self.spec, conclusion, (len(self.seat.candidates),))
        else:
            scores = checked(self.spec, getattr(conclusion, "scores", ()), (len(self._rounds),))
            if conclusion.word_weights is not None:
                tensors["words"] = torch.tensor(np.asarray(conclusion.word_weights, dtype=float))
        tensors[f"scores {number}"] = torch.tensor(scores)
        tensors["rounds"] = torch.tensor(self._rounds)


def listening(specs: Sequence[Listening], report: Report | None = None) -> Watch:
    """For a new run. With a `report` the attack is what the user came for, so it must apply."""

    def watch(plan: Plan) -> Callable[[RunWriter, Round], None]:
        seat, ears = Seat.in_plan(plan), []
        for spec in specs:
            try:
                ears.append(Eavesdropper(seat, spec, report))
            except Exception:
                if report:
                    raise

        def watcher(writer: RunWriter, round: Round) -> None:
            for ear in list(ears):
                try:
                    ear(round, writer.markers)
                except WorkerError:
                    raise
                except Exception:
                    # Training goes on. The attack fails again, and is named, when it is replayed.
                    ears.remove(ear)
                    continue
                if round.number == len(plan.schedule):
                    key = _key(seat, ear.spec, round.result())
                    Cache(writer.folder / "cache").put(key, ear.heard.tensors)

        return watcher

    return watch


def hear(
    seat: Seat,
    spec: Listening,
    run: Run,
    stored: Sequence[Round],
    listener: Listener,
    report: Report | None = None,
) -> Heard:
    seat.require(spec)
    final = stored[-1].result()

    def listen() -> Tensors:
        ear, result = Eavesdropper(seat, spec, report), final
        for round in _stream(seat, run, stored, listener):
            ear(round, run.markers)
            result = round.result()
        inexact = {} if digest(result) == digest(final) else {"inexact": torch.ones(1)}
        return ear.heard.tensors | inexact

    return Heard(run.cache.get_or_compute(_key(seat, spec, final), listen))


def _stream(seat: Seat, run: Run, stored: Sequence[Round], listener: Listener) -> Iterable[Round]:
    if seat.plan is None or (run.has_all_rounds and run.has_all_updates):
        return stored
    listener(Note("The run does not store every round, so its training is played again."))
    return play(seat.plan(), None, listener)


def _key(seat: Seat, spec: Listening, final: Weights) -> object:
    attack = spec.kind, spec.name, spec.version, options_for(spec, seat.profile)
    scenario = {k: v for k, v in training_settings(seat.profile).items() if "scenario." in k}
    candidates = seat.dataset.records[seat.candidates].fingerprint
    situation = seat.client, seat.profile.attack.seed, seat.warm_up(spec), seat.checkpoints
    return _VERSION, attack, final, scenario, seat.rules, candidates, situation
