"""Plays a plan's remaining rounds into a run folder, measuring each global model that is kept."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from cia_cli.base.batching import OutOfMemoryError
from cia_cli.base.errors import DivergenceError, InputError
from cia_cli.base.files import require_disk, write_atomically
from cia_cli.base.progress import Listener, Note, Partial, Step, silent
from cia_cli.core.cache import Cache
from cia_cli.core.stream import Round
from cia_cli.core.weights import is_finite
from cia_cli.data.caveats import about_data
from cia_cli.federation.caveats import about_model, about_training
from cia_cli.federation.plan import Plan
from cia_cli.models.architecture import build
from cia_cli.models.layout import Layout
from cia_cli.runs.manifest import last_number, metrics_by_round
from cia_cli.runs.noise_secret import SECRET_FILE
from cia_cli.runs.reader import stored_round
from cia_cli.runs.stored import is_intact
from cia_cli.runs.tensor_files import bytes_to_store
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.documents import training
from cia_cli.schema.manifest import Metrics
from cia_cli.signals.cached import Signals
from cia_cli.signals.outputs import logits, measure_fit
from cia_cli.training.steps import Steps

# A model this many times worse than one whose outputs are all 0 has blown up.
_DIVERGED_LOSS_RATIO = 100
_ROUNDS_BETWEEN_CHECKS = 20
_SPARE_BYTES = 10**7


def simulate(
    plan: Plan,
    writer: RunWriter,
    listener: Listener,
    watcher: Callable[[Round], None] | None = None,
) -> training.TrainingDocument:
    """`watcher` is shown every round as it ends, stored or not."""
    if not (writer.manifest.records and is_intact(writer.folder, writer.manifest.records)):
        # The secret goes first, so that a run with a table of records has stored its secret.
        if secret := plan.require_secret():
            write_atomically(writer.folder / SECRET_FILE, secret)
        writer.attach_truth(plan.truth)
    for note in plan.dataset.notes:
        listener(Note(note))
    if unseen := int((plan.dealt.member & ~plan.truth.member).sum()):
        listener(Note(f"{unseen:,} records are left out: they are drawn in no round."))
    # Said before the training too, so that the user can stop it.
    warnings = list(about_data(plan.profile, plan.dataset, plan.truth))
    warnings += about_training(plan.profile, plan.architecture)
    for warning in warnings:
        listener(Note(f"Warning: {warning.text}"))
    after = stored_round(writer.folder, writer.markers[-1]) if writer.markers else None
    done, planned = last_number(writer.markers), len(plan.schedule)
    began, left, quality = time.monotonic(), {}, plan.dataset.task.quality_name
    for round in play(plan, after, listener) if done < planned else ():
        try:
            if round.number % _ROUNDS_BETWEEN_CHECKS == 0 and not is_finite(round.result()):
                raise _diverged(plan, round, math.nan)
            metrics = _measure(plan, round, writer.folder) if round.number in plan.kept else None
        except DivergenceError:
            writer.amend(diverged_in=round.number)
            raise
        if metrics:
            writer.append(round, metrics, plan.kept[round.number])
            pace = (time.monotonic() - began) / (round.number - done)
            left[round.number] = pace * (planned - round.number)
            so_far = training.TrainingProgress(
                rounds=_results(writer), rounds_planned=planned, seconds_left=left, quality=quality
            )
            listener(Partial(so_far))
        if watcher:
            watcher(round)
    writer.finish()
    final = writer.markers[-1].metrics
    assert final is not None
    clients, members, tested = len(plan.truth.clients), len(plan.members), len(plan.test_records)
    return training.TrainingDocument(
        run=str(writer.folder),
        train_accuracy=final.train_accuracy,
        test_accuracy=final.test_accuracy,
        quality=quality,
        counts=training.TrainingCounts(clients=clients, members=members, test_records=tested),
        rounds=_results(writer),
        defences=list(writer.manifest.defences),
        warnings=[c.text for c in (*warnings, *about_model(plan.dataset, plan.truth, final))],
    )


def require_room(plan: Plan, folder: Path, rounds_done: int) -> None:
    left = {number: clients for number, clients in plan.kept.items() if number > rounds_done}
    # A round's start is stored too, unless it is the result of the stored round before.
    if models := sum(1 + (n - 1 not in plan.kept) + len(clients) for n, clients in left.items()):
        require_disk(
            folder,
            bytes_to_store(models, plan.start, Layout.of(plan.architecture).frozen) + _SPARE_BYTES,
            "Free some space. A new run can also go to another disk with --out, or keep only "
            "each client's last update with --set storage.keep_updates=1.",
        )


def require_memory(plan: Plan, listener: Listener) -> None:
    """Refuses a training whose least step does not fit, and says if batches will be split."""
    client = max(plan.holdings, key=lambda client: len(plan.holdings[client]))
    records, learner = (
        plan.dataset.records[plan.holdings[client]],
        plan.defences.learners.get(client),
    )
    network, runtime = build(plan.architecture, plan.start, plan.runtime), plan.runtime
    try:
        steps = Steps(network, records, plan.profile.training, runtime, learner, runtime.room)
    except OutOfMemoryError as error:
        raise InputError(error.cause, error.remedy) from error
    if steps.part:
        said = (
            f"A batch of {steps.batch_size} does not fit in memory, so its gradient is summed over "
            f"parts of about {steps.part}. Their size follows the free memory and changes rounding "
            "and dropout, so a repeated or resumed training may not give exactly the same weights."
        )
        listener(Note(said))


def _results(writer: RunWriter) -> list[training.RoundResult]:
    measured = metrics_by_round(writer.markers).items()
    return [training.RoundResult(round=number, **dict(metrics)) for number, metrics in measured]


def _measure(plan: Plan, round: Round, folder: Path) -> Metrics:
    model = round.result()
    outputs = partial(logits, build(plan.architecture, model, plan.runtime), runtime=plan.runtime)
    if plan.dataset.task.form.generates and round.number == len(plan.schedule):
        # These are dear, and the attacks begin with them.
        cache = Cache(folder / "cache", plan.profile.storage.cache_gb * 1e9)
        outputs = partial(Signals(plan.architecture, plan.runtime, cache).fresh_logits, model)
    fit = measure_fit(plan.dataset.task, outputs, plan.members, plan.test_records)
    guessing = plan.dataset.task.blank_loss(plan.members.labels, plan.architecture.classes)
    limit = _DIVERGED_LOSS_RATIO * guessing if guessing > 0 else math.inf
    if not (fit and fit.loss <= limit and is_finite(model)):
        raise _diverged(plan, round, fit.loss if fit else math.nan)
    return fit


def _diverged(plan: Plan, round: Round, loss: float) -> DivergenceError:
    return DivergenceError(
        f"Training diverged in round {round.number}: the loss is {loss:.3g}.",
        f"Train a new run with a learning rate below {plan.profile.training.learning_rate:g}: "
        "--set training.learning_rate=RATE."
        + (" A defence's noise can also be the cause." if plan.defences.uses else ""),
    )


def play(plan: Plan, after: Round | None, listener: Listener) -> Iterator[Round]:
    """The rounds, with one progress bar for them all if most are not stored."""
    sparse = len(plan.kept) < len(plan.schedule)
    for round in plan.actual_federation().rounds(plan.start, after, silent if sparse else listener):
        yield round
        if sparse:
            listener(Step("Rounds", round.number, len(plan.schedule)))
