"""Brings a run together with its model and its records, and checks that they belong together."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path, write_atomically
from cia_cli.base.progress import Listener, Note
from cia_cli.base.references import is_reference, load_reference
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import overridden, validated
from cia_cli.core.stream import Round, clients_of
from cia_cli.core.truth import Truth
from cia_cli.data.attached import Attachment, about_sites, require_alike, with_further
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoding import Encoding, input_columns
from cia_cli.data.fitting import encoder_for, labels_by_position, options_for_table
from cia_cli.data.labels import fit_labels, require_no_fractions
from cia_cli.data.sources import locate
from cia_cli.federation.plan import Plan
from cia_cli.federation.resumption import secret_of
from cia_cli.federation.train import run_named
from cia_cli.models.architecture import as_in
from cia_cli.models.networks import NETWORKS
from cia_cli.models.recorded import recorded_architecture, recorded_classes
from cia_cli.recording.weights import read_weights
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest
from cia_cli.runs.reader import Run, training_data
from cia_cli.runs.truth_table import encode_truth, same_truth
from cia_cli.schema.manifest import Architecture, Recording, Simulation
from cia_cli.schema.profile import (
    Profile,
    StoredProfile,
    amended,
    is_training_key,
    load_profile,
    movable_keys,
    setting,
)
from cia_cli.signals.cached import Signals
from cia_cli.signals.checks import outputs_of, require_outputs, require_sound_task
from cia_cli.signals.fit import measure_fit
from cia_cli.sources import fidelity
from cia_cli.sources.predictions import open_predictions
from cia_cli.sources.rounds.checked import CheckedRounds
from cia_cli.sources.rounds.statistics import LOCAL_STATISTICS, with_own_statistics
from cia_cli.sources.run_case import RunCase
from cia_cli.tasks.catalogue import task_named
from cia_cli.training.augmentation import AUGMENT_FLAG

_ATTACHED = "attached.json"
_NOT_CLOSED = "The recording was not closed, so training may have gone on after its round {}."
_COLUMN_KEYS = ("data.label", "data.client_column", "data.group_column")
_OPEN_IF_RECORDED = ("task", "data", "model", "training", "defence", "records")


def open_case(
    name: str | Path | None,
    data: str | Path | None,
    settings: Mapping[str, Any] | None,
    listener: Listener,
    profile: Profile | None = None,
) -> RunCase:
    """A `profile` replaces the run's own. It must describe the same training."""
    run = Run.open(find_run(name, listener))
    settings = {**(settings or {}), **({} if data is None else {"data.source": str(data)})}
    if run.manifest.simulation:
        case = _simulated(run, run.manifest.simulation, settings, profile)
    elif run.manifest.recording and run.manifest.recording.predictions:
        case = open_predictions(run, run.manifest.recording.predictions, settings)
    else:
        assert run.manifest.recording is not None
        case = _recorded(run, run.manifest.recording, settings)
    if is_reference(augment := case.profile.training.augment):
        load_reference(augment, AUGMENT_FLAG)
    dataset, truth = with_further(case.dataset, case.truth, case.profile)
    for note in dataset.notes if case.profile.records.members else ():
        listener(Note(note))
    case = replace(case, dataset=dataset, truth=truth, listener=listener)
    _ = case.participant  # A name that is no client's is refused before any work.
    return case


def open_after_training(
    run: str, profile: str | Path | None, settings: Mapping[str, Any], listener: Listener
) -> RunCase:
    """With the attacks' options as given now. A resumed run stores those that it began with."""
    simulation = read_manifest(Path(run)).simulation
    assert simulation is not None
    movable = movable_keys(simulation.profile)
    later = {k: v for k, v in settings.items() if k in movable or not is_training_key(k)}
    return open_case(
        run,
        None,
        later,
        listener,
        load_profile(profile, settings) if profile and not run_named(profile) else None,
    )


def _simulated(
    run: Run, simulation: Simulation, settings: Mapping[str, Any], whole: Profile | None
) -> RunCase:
    profile = amended(whole or simulation.profile, settings)
    movable = movable_keys(simulation.profile)
    attaching = bool(profile.records.members or profile.records.non_members)
    for key in settings:
        if key == "task" and setting(profile, key) == setting(simulation.profile, key):
            continue
        if is_training_key(key) and key not in (*movable, *(_COLUMN_KEYS if attaching else ())):
            raise InputError(
                f"'{key}' was fixed when the run was trained.",
                "Give it to `cia fl train` for a new run. The attacker's seed is attack.seed.",
            )
    source = profile.data.source
    if source != simulation.profile.data.source:
        source = locate(source)
    places = {"source": source, "preprocess": profile.data.preprocess}
    trained = profile.model_copy(update={"data": simulation.profile.data.model_copy(update=places)})
    dataset, truth = training_data(run.folder, simulation, trained), run.truth()
    architecture, final = run.manifest.architecture, run.markers[-1].metrics
    assert architecture is not None
    assert final is not None
    moved = {"name": profile.model.name} if "model.name" in movable else {}
    architecture = as_in(profile, dataset.task, architecture.model_copy(update=moved))
    plan = cache(lambda: _plan_again(run, trained, dataset, truth))
    case = RunCase(profile, dataset, truth, architecture, plan, run, run.rounds(), final)
    runtime = case.runtime
    if architecture.name not in NETWORKS or "task" in movable:
        test = dataset.select(truth.rows("evaluate", "calibrate", member=False))
        model = case.rounds[-1].result()
        outputs_of(architecture, model, test, runtime)
        logits = Signals(architecture, runtime, run.cache).fresh_logits(model, test)
        fidelity.require_as_stored(dataset.task, dataset.task.measure(logits, test.labels), final)
    if not attaching:
        return case
    assert dataset.encoding is not None
    attachment = Attachment.read(profile)
    labels = replace(dataset.encoding.labels, column=profile.data.label)
    encoding = replace(dataset.encoding, labels=labels)
    inputs = attachment.inputs(encoding.inputs)
    require_alike(inputs, dataset.records, attachment.members.where)
    attached = replace(attachment.dataset(inputs, encoding, dataset.task), words=dataset.words)
    reported = (case.rounds[-1], final.test_accuracy.value)
    own = _attached(run, attachment, attached, architecture, case.rounds, reported)
    return replace(own, plan=plan)


def _plan_again(run: Run, profile: Profile, dataset: Dataset, truth: Truth) -> Plan:
    plan = Plan.draw(profile, dataset, secret_of(run.folder, run.manifest))
    if not same_truth(encode_truth(plan.truth), encode_truth(truth)):
        raise InputError(
            f"The training of {run.folder} cannot be played again: its seed no longer gives its "
            "split.",
            f"Use the NumPy that trained it ({run.manifest.libraries['numpy']}), or a new run.",
        )
    return plan


def _recorded(run: Run, recording: Recording, settings: Mapping[str, Any]) -> RunCase:
    profile = amended(_remembered(run, recording, settings), settings)
    attachment, task = Attachment.read(profile), task_named(profile.task)
    options = options_for_table(attachment.members, profile, task)
    columns, name = input_columns(attachment.members, options, recorded=True), profile.model.name
    encode = encoder_for(attachment.members, columns, options, name, task, recorded=True)
    inputs, weights = attachment.inputs(encode), run.rounds()[-1].result()
    labelled = attachment.members if task.labels == "tokens" else attachment.labels
    if labels := labels_by_position(labelled, options, task, encode):
        inputs = replace(inputs, labels=attachment.labelled_by(labels))
    base = read_weights(user_path(profile.model.base)) if profile.model.base else {}
    shape = tuple(inputs.stored.shape[1:])
    architecture = recorded_architecture(profile, task, shape, weights, base)
    checked = CheckedRounds.of(run, architecture, base)
    rounds, runtime = checked.rounds, Runtime.create(profile.runtime)
    outputs = outputs_of(architecture, rounds[-1].result(), inputs, runtime)
    labels = labels or fit_labels(labelled, options, task, scaled=False)
    if profile.task is None and "records.members" in settings:
        require_no_fractions(labels.names, options.label)
    if task.labels == "class":
        labels = replace(labels, names=recorded_classes(attachment.labels, options, outputs))
    require_outputs(outputs, labels.names, architecture)
    dataset = attachment.dataset(inputs, Encoding(tuple(columns), encode, labels), task)
    require_sound_task(architecture, rounds[-1].result(), dataset.records, runtime)
    accuracies = {m.number: m.accuracy for m in run.markers if m.accuracy is not None}
    reports = [(r, accuracies[r.number]) for r in rounds if r.number in accuracies]
    faults = checked.problems
    if estimated := with_own_statistics(rounds, architecture, dataset, runtime):
        # The accuracy that was reported is that of other statistics.
        rounds, reports, faults = estimated, [], [LOCAL_STATISTICS, *faults]
    # What another task's training calls its accuracy may be any figure.
    reported = reports[-1] if reports and task.quality_name == "accuracy" else None
    case = _attached(run, attachment, dataset, architecture, rounds, reported)
    kept = profile.model_dump(mode="json", include=set(_OPEN_IF_RECORDED), exclude_defaults=True)
    paths = kept["records"].keys() & {"members", "non_members", "canaries"}
    sources = {key: locate(kept["records"][key]) for key in paths}
    kept.setdefault("data", {})["encoding"] = options.encoding
    kept["records"] |= sources | {"unknown": None}
    if profile.model.base:
        kept["model"]["base"] = str(user_path(profile.model.base).absolute())
    write_atomically(run.folder / _ATTACHED, json.dumps(kept, indent=2).encode())
    problems = list(recording.problems)
    problems += [] if run.manifest.rounds else [_NOT_CLOSED.format(run.last_round)]
    unfit = "the recording is incomplete" if problems else case.unfit_to_judge
    return replace(
        case,
        cautions=[*problems, *checked.cautions, *case.cautions],
        unfit_to_judge=unfit,
        problems=tuple(faults),
    )


def _remembered(run: Run, recording: Recording, settings: Mapping[str, Any]) -> Profile:
    """What was given with the records last time holds until other members are named."""
    for key in settings:
        if key == "canaries":
            raise InputError(
                "A recorded run cannot be given new canaries.",
                "Make them with `cia canaries`, train with them, and give that folder.",
            )
        if key == "data.source":
            raise InputError(
                f"{run.folder} was recorded, so it has no data of its own for --data to find.",
                "Give its records with --members PATH and --non-members PATH.",
            )
        if is_training_key(key) and not key.startswith(_OPEN_IF_RECORDED):
            raise InputError(
                f"'{key}' is for training, and this run was recorded.", "Leave it out."
            )
    path = run.folder / _ATTACHED
    named = {"model.name": recording.model or "auto", "data.preprocess": recording.preprocess}
    if "records.members" in settings or not path.exists():
        return validated(Profile, overridden({}, named))
    try:
        return TypeAdapter(StoredProfile).validate_json(path.read_bytes())
    except ValueError as error:
        raise InputError(
            f"{path} is truncated or malformed.", "Give --members and --non-members again."
        ) from error


def _attached(
    run: Run,
    attachment: Attachment,
    dataset: Dataset,
    architecture: Architecture,
    rounds: tuple[Round, ...],
    reported: tuple[Round, float] | None,
) -> RunCase:
    profile, truth = attachment.profile, attachment.truth(dataset, clients_of(rounds))
    runtime, cautions = Runtime.create(profile.runtime), list(about_sites(dataset, truth))
    task, members = dataset.task, dataset.records[np.flatnonzero(truth.member)]
    others = dataset.records[dataset.train_size :]
    fit = measure_fit(architecture, rounds[-1].result(), members, others, runtime)
    if profile.records.accuracy is not None:
        reported = rounds[-1], profile.records.accuracy
    if reported:
        if fit and reported[0] is rounds[-1]:
            here = fit.test_accuracy
        else:
            here = fidelity.measured(architecture, reported[0].result(), others, runtime)
        fidelity.require_as_reported(task, here, len(others), reported[1])
    if fit is None or reported is None:
        fit = fidelity.require_some_skill(task, fit, members)
        cautions.append(
            f"No {task.quality_name} was recorded to check ours against: "
            f"{fit.test_accuracy.value:.1%} on the non-members. If yours differs, so does your "
            "preprocessing, and these figures are too low. --accuracy makes the check."
        )
    unfit = fidelity.members_fit_worse(task, fit, insisted=profile.records.accuracy is not None)
    cautions += [unfit] if unfit else []
    reason = unfit and "the model does worse on the members than on the others"
    return RunCase(profile, dataset, truth, architecture, None, run, rounds, fit, cautions, reason)
