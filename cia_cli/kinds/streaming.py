"""Kinds whose attacks are a participant's `Observer` of every round.

A run of thousands of rounds stores few of them. So an attack observes while the run is trained, and
its conclusions are stored in the run. Failing that, the training is played again from its seed.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError, WorkerError
from cia_cli.base.hashing import digest
from cia_cli.base.progress import Note
from cia_cli.core.cache import Cache, Tensors
from cia_cli.core.stream import Round
from cia_cli.core.weights import Weights
from cia_cli.federation.plan import Plan
from cia_cli.federation.simulation import play
from cia_cli.federation.train import Watch
from cia_cli.kinds.base import BUILT_IN, CANDIDATES, Kind, SpecT, kinds
from cia_cli.runs.manifest import metrics_by_round
from cia_cli.runs.reader import OBSERVED, Run
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.manifest import Metrics, RoundMarker
from cia_cli.schema.profile import TrainingOptions, training_settings
from cia_cli.schema.specs import Spec
from cia_cli.sources.case import TrainingCase, checkpoints
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.observers import Observation, Observer, ObserverContext, observe
from cia_cli.threat.runner import run_plugin
from cia_cli.threat.views import as_participant
from cia_cli.training.recipe import Recipe

# Raise it when observations change, so that cached conclusions are not used.
_VERSION = 1
_AGAIN = Note("The run does not store every round, so its training is played again.")
_INEXACT = Caveat.of(
    "inexact-replay",
    "Played again here, the training ended with other weights than the run's, as rounding differs "
    "between machines. The figures are those of a like training.",
)


@dataclass(frozen=True)
class Conclusions:
    tensors: Tensors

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


Report = Callable[[TrainingCase, Conclusions, dict[int, Metrics]], None]
"""Called at each checkpoint, with the metrics of the stored rounds so far."""


class StreamingKind(Kind[SpecT]):
    @abstractmethod
    def arguments(self, case: TrainingCase, context: ObserverContext) -> tuple[object, ...]:
        """What the plugin's code is given before its options."""

    @abstractmethod
    def kept(self, case: TrainingCase, spec: SpecT, conclusion: Any, rounds: int) -> Tensors:
        """The `scores` in a conclusion after that many rounds, and what else is to be kept."""

    def warm_up(self, case: TrainingCase) -> int:
        """The rounds at the start that the attack passes over."""
        return 0

    def follows_training(self, case: TrainingCase) -> bool:
        return case.plan is not None

    def conclusions(self, case: RunCase, spec: SpecT, report: Report | None = None) -> Conclusions:
        self.require(case.seen_by(spec), spec)
        run, final = case.run, case.rounds[-1].result()

        def replayed() -> Tensors:
            feed, result = Feed(case, spec, report), final
            rounds: Iterable[Round] = case.rounds
            if case.plan and _must_train_again(case):
                case.listener(_AGAIN)
                rounds = play(case.plan(), None, case.listener)
            for round in rounds:
                feed(round, run.markers)
                result = round.result()
            exact = digest(result) == digest(final)
            return feed.tensors | ({} if exact else {"inexact": torch.ones(1)})

        if (tensors := _stored(run, key := self.key(case, spec, final))) is None:
            run.observed.put(key, tensors := replayed())
        if "inexact" in tensors and _INEXACT not in case.caveats:
            case.caveats.append(_INEXACT)
        return Conclusions(tensors)

    def as_stored(self, case: RunCase, spec: SpecT) -> SpecT | None:
        """The latest version that needs no training played again. None if there is none."""
        if not (_must_train_again(case) and spec.version.isdecimal()):
            return spec
        final = case.rounds[-1].result()
        versions = (replace(spec, version=str(n)) for n in range(int(spec.version), 0, -1))
        held = next((s for s in versions if _stored(case.run, self.key(case, s, final))), None)
        if held and held.version != spec.version:
            text = (
                f"The figures of {spec.name} are those that its version {held.version} stored, and "
                "may be too low. `cia audit RUN` plays the training again for the present one."
            )
            case.caveats.append(Caveat.of("older-attack", text))
        return held

    def key(self, case: TrainingCase, spec: SpecT, final: Weights) -> object:
        attack = spec.kind, spec.name, spec.version, case.options(spec)
        scenario = {k: v for k, v in training_settings(case.profile).items() if "scenario." in k}
        seed, numbers = case.profile.attack.seed, checkpoints(case.stored)
        situation = case.participant, seed, self.warm_up(case), numbers
        candidates = case.records(*CANDIDATES).fingerprint
        return _VERSION, attack, final, scenario, server_rules(case), candidates, situation


def _stored(run: Run, key: object) -> Tensors | None:
    """Runs of earlier releases have their conclusions in the cache."""
    return (run.observed if key in run.observed else run.cache).get(key)


def _must_train_again(case: RunCase) -> bool:
    return case.plan is not None and not (case.run.has_all_rounds and case.run.has_all_updates)


class Feed:
    """Shows the rounds to one attack, and keeps what it concludes at each checkpoint."""

    def __init__(self, case: TrainingCase, spec: Spec, report: Report | None = None) -> None:
        self.case, self.spec, self._report = case, spec, report
        self.kind = cast(StreamingKind[Spec], BUILT_IN[spec.kind])
        self.kind.require(case, spec)
        context = ObserverContext(
            *(case.layout.trained, case.layout.embedding, case.profile.attack.seed),
            padding=case.layout.padding,
            _grants=case.grants(spec),
            _architecture=case.architecture,
            _runtime=case.runtime,
        )
        self._clock = context._clock
        self._observer: Observer = case.call(spec, *self.kind.arguments(case, context))
        self._checkpoints, self._warm_up = checkpoints(case.stored), self.kind.warm_up(case)
        self._rounds: list[int] = []
        self._starts: dict[int, Weights] = {}
        self.tensors: Tensors = {}

    def __call__(self, round: Round, markers: Sequence[RoundMarker]) -> None:
        case, spec, number = self.case, self.spec, round.number
        observation = observed(case, round, self._starts.get(number - 1))
        self._starts, self._clock.round = {number: observation.model}, number
        if observation.others and number > self._warm_up:
            run_plugin(spec, case.listener, self._observer.observe, observation)
            self._rounds.append(number)
        if number in self._checkpoints and self._rounds:
            conclusion = run_plugin(spec, case.listener, self._observer.conclude)
            kept = self.kind.kept(case, spec, conclusion, len(self._rounds))
            self.tensors[f"scores {number}"] = kept.pop("scores")
            self.tensors |= kept | {"rounds": torch.tensor(self._rounds)}
            if self._report:
                self._report(case, Conclusions(self.tensors), metrics_by_round(markers))


def observed(case: TrainingCase, round: Round, before: Weights | None) -> Observation:
    """The attacker knows the defences, and so what the server does to its own update."""
    seen = as_participant(round, case.participant)
    rules = Recipe(server_rules(case), case.recipe.rounds).in_round(round.number)
    if case.plan is None or not (defences := case.plan().defences).act_on_received:
        return observe(seen, rules, before)
    return observe(seen, rules, before, partial(defences.receive, names=case.layout.trained))


def server_rules(case: TrainingCase) -> TrainingOptions:
    """A recording does not say whether its server has momentum, so that has to be given."""
    options = case.profile.training
    unsaid = case.plan is None and options.momentum == TrainingOptions().momentum
    return options.model_copy(update={"momentum": 0.0}) if unsaid else options


def while_training(specs: Sequence[Spec], report: Report | None = None) -> Watch:
    """For a new run. With a `report` the attack is what the user came for, so it must apply."""

    def watch(plan: Plan) -> Callable[[RunWriter, Round], None]:
        case, feeds = TrainingCase.of_plan(plan), []
        for spec in (spec for spec in specs if kinds()[spec.kind].follows_training(case)):
            with suppress(*(() if report else (Exception,))):
                cases = [case] if report else case.cases_for(spec)
                feeds += [Feed(each, spec, report) for each in cases]

        def watcher(writer: RunWriter, round: Round) -> None:
            for feed in list(feeds):
                try:
                    feed(round, writer.markers)
                except WorkerError:
                    raise
                except Exception:
                    # Training goes on. The attack fails again, and is named, when it is replayed.
                    feeds.remove(feed)
                    continue
                if round.number == len(plan.schedule):
                    key = feed.kind.key(feed.case, feed.spec, round.result())
                    Cache(writer.folder / OBSERVED).put(key, feed.tensors)

        return watcher

    return watch
