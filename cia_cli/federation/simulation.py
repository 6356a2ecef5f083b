"""Plays a plan's remaining rounds into a run folder, measuring each global model."""

import math
import time

from cia_cli.data.split import copied_members
from cia_cli.documents.training import (
    RoundResult,
    TrainingCounts,
    TrainingDocument,
    TrainingProgress,
)
from cia_cli.errors import InputError
from cia_cli.evaluation.intervals import proportion
from cia_cli.federation.plan import Plan
from cia_cli.federation.stream import Round
from cia_cli.models.architecture import build, is_finite
from cia_cli.progress import Listener, Note, Partial
from cia_cli.runs.manifest import Metrics
from cia_cli.runs.reader import stored_round
from cia_cli.runs.writer import RunWriter
from cia_cli.signals import outputs

# Guessing evenly costs log(classes). A model this many times worse has blown up.
_DIVERGED_LOSS_RATIO = 100


def simulate(plan: Plan, writer: RunWriter, listener: Listener) -> TrainingDocument:
    _warn_about_data(plan, listener)
    done, planned = len(writer.markers), len(plan.schedule)
    start = stored_round(writer.folder, writer.markers[-1]).result() if done else plan.start
    began = time.monotonic()
    seconds_left = {}
    for round in plan.federation().rounds(start, done + 1, listener):
        writer.append(round, _measure(plan, round), plan.kept_updates[round.number - 1])
        pace = (time.monotonic() - began) / (round.number - done)
        seconds_left[round.number] = pace * (planned - round.number)
        so_far = TrainingProgress(
            rounds=_results(writer), rounds_planned=planned, seconds_left=seconds_left
        )
        listener(Partial(so_far))
    writer.finish()
    final = writer.markers[-1].metrics
    _warn_about_model(plan, final, listener)
    return TrainingDocument(
        run=str(writer.folder),
        train_accuracy=final.train_accuracy,
        test_accuracy=final.test_accuracy,
        counts=TrainingCounts(
            clients=len(plan.truth.clients),
            members=len(plan.members),
            test_records=len(plan.test_records),
        ),
        rounds=_results(writer),
    )


def _results(writer: RunWriter) -> list[RoundResult]:
    return [RoundResult(round=marker.number, **dict(marker.metrics)) for marker in writer.markers]


def _measure(plan: Plan, round: Round) -> Metrics:
    network = build(plan.architecture, round.result(), plan.runtime)
    train, test = plan.members, plan.test_records
    train_logits, test_logits = (outputs.logits(network, r, plan.runtime) for r in (train, test))
    loss = float(outputs.losses(train_logits, train.labels).mean())
    limit = _DIVERGED_LOSS_RATIO * math.log(plan.architecture.classes)
    if not (loss <= limit and is_finite(round.result())):
        raise InputError(
            f"Training diverged in round {round.number}: the loss is {loss:.3g}.",
            f"Train a new run with a learning rate below {plan.profile.training.learning_rate:g}: "
            "--set training.learning_rate=RATE.",
        )
    return Metrics(
        loss=loss,
        train_accuracy=proportion(int((train_logits.argmax(1) == train.labels).sum()), len(train)),
        test_accuracy=proportion(int((test_logits.argmax(1) == test.labels).sum()), len(test)),
    )


def _warn_about_data(plan: Plan, listener: Listener) -> None:
    if unused := len(plan.truth.rows("unused")):
        listener(Note(f"{unused:,} records are left out: their clients are drawn in no round."))
    if copies := copied_members(plan.dataset, plan.truth):
        listener(
            Note(
                f"Warning: {copies:,} of the {len(plan.test_records):,} test records are copies of "
                "members. No attack can tell those apart, so the leak will be understated."
            )
        )


def _warn_about_model(plan: Plan, final: Metrics, listener: Listener) -> None:
    commonest = float(plan.members.labels.bincount().max()) / len(plan.members)
    if final.train_accuracy.low <= commonest:
        listener(
            Note(
                "Warning: the model does no better than naming the commonest class. That it "
                "leaks little says nothing about a model that has learnt."
            )
        )
