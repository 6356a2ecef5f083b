"""Plays a plan's remaining rounds into a run folder, measuring each global model."""

import math
import time

from cia_cli.documents.training import (
    RoundResult,
    TrainingCounts,
    TrainingDocument,
    TrainingProgress,
)
from cia_cli.errors import DivergenceError
from cia_cli.evaluation import caveats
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
    if unused := len(plan.truth.rows("unused")):
        listener(Note(f"{unused:,} records are left out: their clients are drawn in no round."))
    # Said before the training too, so that the user can stop it.
    warnings = list(caveats.about_data(plan.dataset, plan.truth))
    for warning in warnings:
        listener(Note(f"Warning: {warning}"))
    done, planned = len(writer.markers), len(plan.schedule)
    start = stored_round(writer.folder, writer.markers[-1]).result() if done else plan.start
    began = time.monotonic()
    seconds_left = {}
    for round in plan.federation().rounds(start, done + 1, listener):
        try:
            metrics = _measure(plan, round)
        except DivergenceError:
            writer.mark_diverged(round.number)
            raise
        writer.append(round, metrics, plan.kept_updates[round.number - 1])
        pace = (time.monotonic() - began) / (round.number - done)
        seconds_left[round.number] = pace * (planned - round.number)
        so_far = TrainingProgress(
            rounds=_results(writer), rounds_planned=planned, seconds_left=seconds_left
        )
        listener(Partial(so_far))
    writer.finish()
    final = writer.markers[-1].metrics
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
        defences=list(writer.manifest.defences),
        warnings=[*warnings, *caveats.about_model(plan.dataset, plan.truth, final)],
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
        raise DivergenceError(
            f"Training diverged in round {round.number}: the loss is {loss:.3g}.",
            f"Train a new run with a learning rate below {plan.profile.training.learning_rate:g}: "
            "--set training.learning_rate=RATE."
            + (" A defence's noise can also be the cause." if plan.defences.uses else ""),
        )
    return Metrics(
        loss=loss,
        train_accuracy=proportion(int((train_logits.argmax(1) == train.labels).sum()), len(train)),
        test_accuracy=proportion(int((test_logits.argmax(1) == test.labels).sum()), len(test)),
    )
