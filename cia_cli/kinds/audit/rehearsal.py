"""A rehearsal: stand-in clients train on non-members, and an attack looks for those."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.hashing import digest
from cia_cli.core.stream import Round, Update, held
from cia_cli.core.truth import NOBODY, Truth
from cia_cli.core.weights import Weights, is_finite, size_in_bytes
from cia_cli.federation.protocol import weighted_mean
from cia_cli.kinds.base import scores_of
from cia_cli.models.architecture import build
from cia_cli.schema.profile import TrainingOptions
from cia_cli.schema.specs import Spec
from cia_cli.signals import outputs
from cia_cli.sources.case import reads_change
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.sources.run_case import Base, RunCase
from cia_cli.threat.runner import checked
from cia_cli.training.defences import Defences
from cia_cli.training.recipe import Job
from cia_cli.training.steps import batch_loss
from cia_cli.training.trainer import train_many

_FEWEST_SPARE, _MOST_OUTSIDERS, _MOST_OWN = 30, 150, 400
_TRIES, _USUAL_FOR_ADAM = 6, 1e-3


def spare_rows(case: RunCase) -> Ints:
    """No figure of the audit depends on a rehearsal, so it may use these again."""
    rows = case.rows("fit", "calibrate", "select", member=False)
    return rows if len(rows) >= _FEWEST_SPARE else rows[:0]


def plausible_recipes(case: RunCase) -> list[TrainingOptions]:
    options = case.recipe.in_round(1)
    if case.profile.federation.protocol == "sgd":
        return [options.model_copy(update={"local_epochs": 1, "momentum": 0.0})]
    adam = options.model_copy(update={"optimiser": "adam", "learning_rate": _USUAL_FOR_ADAM})
    return [options] if case.profile.training != TrainingOptions() or case.plan else [options, adam]


def rehearsed_scores(
    case: RunCase, spec: Spec, clients: int, size: int, options: TrainingOptions, defences: Defences
) -> tuple[Floats, Floats] | None:
    """Those of the members and of outsiders, after one round from the first model."""
    rows, count = spare_rows(case), clients * size
    # A text has many positions, so fewer fit a metric, and each is dear.
    most_own = _MOST_OWN // 2 if case.task.form.generates else _MOST_OWN
    members, rest = rows[:count], rows[count:][: _MOST_OUTSIDERS + most_own]
    outsiders, own = np.split(rest, [min(_MOST_OUTSIDERS, len(rest) // 2)])
    owner = np.full(len(case.truth.role), NOBODY)
    role = np.full(len(case.truth.role), "unused", "U9")
    owner[members] = np.arange(count) % clients
    role[outsiders] = role[members] = "evaluate"
    role[own] = role[members[: count // 3]] = "fit"
    first = case.base.weights if case.base and reads_change(spec) else case.rounds[0].start
    start, names = first(), tuple(map(str, range(clients)))
    holdings = [case.dataset.records[members[place::clients]] for place in range(clients)]
    epochs, safeguards = options.local_epochs, defences.safeguards
    jobs = [Job(start, each, options, epochs, 0, None, safeguards) for each in holdings]
    # Each adversary's control rehearses the same round.
    key = digest("rehearsal", start, [r.fingerprint for r in holdings], options, defences.uses)
    models = case.run.scratch.recalled(
        key,
        partial(_trained, case, jobs),
        lambda models: sum(map(size_in_bytes, models or ())),
        case.runtime,
    )
    if models is None:
        return None
    with case.runtime.seeded(0):
        models = [defences.send(start, model, case.layout.trained) for model in models]
    updates = tuple(Update(names[place], size, held(model)) for place, model in enumerate(models))
    round = Round(1, held(start), held(weighted_mean(models, [1] * clients)), names, updates)
    attack = case.profile.attack.model_copy(update={"participant": None})
    kept = {use.name: case.profile.defence[use.name] for use in defences.uses}
    settings = {"attack": attack, "defence": kept, "training": options}
    staged = replace(case, profile=case.profile.model_copy(update=settings), attacker=None)
    truth = Truth(names, owner, role)
    if reads_change(spec):
        staged = replace(staged, base=Base("", held(start), is_public=True), checkpoints=())
    staged = replace(staged, truth=truth, rounds=(round,), coverage={}).seen_by(spec)
    scores = scores_of(staged, spec, staged.rows("evaluate"))
    return scores[member := staged.is_member("evaluate")], scores[~member]


def memorised_scores(
    case: RunCase, spec: Spec, models: int, size: int, steps: int, pace: float = 1
) -> tuple[Floats, Floats] | None:
    """The same for the final model, after it has learnt `size` records' random labels.

    `pace` times the recipe's learning rate makes up for few `steps`.
    """
    outsiders_wanted = _MOST_OUTSIDERS if pace == 1 else 3 * size
    records = case.dataset.records[spare_rows(case)[: models * size + outsiders_wanted]]
    if not case.task.form.generates:  # A text is its own label, and as hard to guess.
        records = replace(records, labels=records.labels.roll(1, dims=0))
    options = case.recipe.in_round(1).model_copy(update={"augment": "none", "proximal": 0})
    faster = {"batch_size": size, "learning_rate": pace * options.learning_rate}
    options, final = options.model_copy(update=faster), case.rounds[-1].result()
    parts = records[: models * size].batches(size)
    trained = _trained(case, [Job(final, part, options, steps, 0) for part in parts])
    if trained is None:
        return None
    members, outsiders = [], []
    for place, (part, model) in enumerate(zip(parts, trained, strict=True)):
        staged = replace(case, rounds=(Round(1, held(final), held(model), (), ()),), coverage={})
        both = part + records[models * size :][place::models]
        scores = checked(spec, staged.attack(spec, both), (len(both),))
        members.append(scores[:size])
        outsiders.append(scores[size:])
    return np.concatenate(members), np.concatenate(outsiders)


def planted_scores(case: PredictionsCase, spec: Spec) -> tuple[Floats, Floats]:
    """With no model to train, some non-members get the outputs of records learnt by heart."""
    planted, outsiders = np.array_split(spare_rows(case)[: 2 * _MOST_OWN], 2)
    scores = case.attack(spec, case.as_if_memorised(planted) + case.dataset.records[outsiders])
    return scores[: len(planted)], scores[len(planted) :]


def _trained(case: RunCase, jobs: list[Job]) -> list[Weights] | None:
    """A guessed learning rate may be far too high, so it is lowered until training works."""

    def loss(model: Weights) -> float:
        network = build(case.architecture, model, case.runtime)
        if not case.layout.has_statistics:
            return outputs.mean_loss(network, jobs[0].records, case.runtime)
        # BatchNorm's running statistics lag behind so short a training.
        with case.runtime.seeded(0), torch.no_grad():
            return float(batch_loss(network.train(), jobs[0].records.to(case.runtime.device)))

    before = loss(jobs[0].start)
    for _ in range(_TRIES):
        models = list(train_many(case.architecture, jobs, case.runtime))
        if all(map(is_finite, models)) and loss(models[0]) <= before:
            return models
        lower = {"learning_rate": jobs[0].options.learning_rate / 10}
        jobs = [replace(job, options=job.options.model_copy(update=lower)) for job in jobs]
    return None
