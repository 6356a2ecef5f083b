"""A recording of the user's own training, with the model and the records that the user names."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path, write_atomically
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import overridden, validated
from cia_cli.data.attached import Attachment
from cia_cli.data.encoding import Encoding, input_columns
from cia_cli.data.fitting import encoder_for, labels_by_position, options_for_table
from cia_cli.data.labels import fit_labels, require_classes
from cia_cli.data.sources import locate
from cia_cli.models.recorded import recorded_architecture, recorded_classes
from cia_cli.recording.weights import read_weights
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.manifest import Recording
from cia_cli.schema.profile import Profile, StoredProfile, amended, is_training_key
from cia_cli.signals.checks import outputs_of, require_outputs, require_sound_task
from cia_cli.sources.attaching import attached_case
from cia_cli.sources.rounds.checked import checked_rounds
from cia_cli.sources.rounds.statistics import LOCAL_STATISTICS, with_own_statistics
from cia_cli.sources.run_case import RunCase
from cia_cli.tasks.catalogue import task_named

_ATTACHED = "attached.json"
_OPEN_IF_RECORDED = ("task", "data", "model", "training", "defence", "records")


def open_recorded(run: Run, recording: Recording, settings: Mapping[str, Any]) -> RunCase:
    profile = amended(_remembered(run, recording, settings), settings)
    attachment, task = Attachment.read(profile), task_named(profile.task)
    options = options_for_table(attachment.members, profile, task)
    columns, name = input_columns(attachment.members, options, recorded=True), profile.model.name
    encode = encoder_for(attachment.members, columns, options, name, task, recorded=True)
    inputs, weights = attachment.inputs(encode), run.rounds()[-1].result()
    labelled = attachment.members if task.form.generates else attachment.labels
    if labels := labels_by_position(labelled, options, task, encode):
        inputs = replace(inputs, labels=attachment.labelled_by(labels))
    base = read_weights(user_path(profile.model.base)) if profile.model.base else {}
    shape = tuple(inputs.stored.shape[1:])
    architecture = recorded_architecture(profile, task, shape, weights, base)
    rounds, caveats, faults = checked_rounds(run, architecture, base)
    runtime = Runtime.create(profile.runtime)
    outputs = outputs_of(architecture, rounds[-1].result(), inputs, runtime)
    labels = labels or fit_labels(labelled, options, task, scaled=False)
    if profile.task is None and "records.members" in settings:
        require_classes(labels.names, options.label)
    if task.form.one_class:
        labels = replace(labels, names=recorded_classes(attachment.labels, options, outputs))
    require_outputs(outputs, labels.names, architecture)
    dataset = attachment.dataset(inputs, Encoding(tuple(columns), encode, labels), task)
    require_sound_task(architecture, rounds[-1].result(), dataset.records, runtime)
    accuracies = {m.number: m.accuracy for m in run.markers if m.accuracy is not None}
    reports = [(r, accuracies[r.number]) for r in rounds if r.number in accuracies]
    if estimated := with_own_statistics(rounds, architecture, dataset, runtime):
        # The accuracy that was reported is that of other statistics.
        rounds, reports, faults = estimated, [], [LOCAL_STATISTICS, *faults]
    # What another task's training calls its accuracy may be any figure.
    reported = reports[-1] if reports and task.measures_accuracy else None
    case = attached_case(run, attachment, dataset, architecture, rounds, reported)
    kept = profile.model_dump(mode="json", include=set(_OPEN_IF_RECORDED), exclude_defaults=True)
    paths = kept["records"].keys() & {"members", "non_members", "canaries"}
    sources = {key: locate(kept["records"][key]) for key in paths}
    kept.setdefault("data", {})["encoding"] = options.encoding
    kept["records"] |= sources | {"unknown": None}
    if profile.model.base:
        kept["model"]["base"] = str(user_path(profile.model.base).absolute())
    write_atomically(run.folder / _ATTACHED, json.dumps(kept, indent=2).encode())
    premises = *case.premises, *_incomplete(run, recording), *faults
    return replace(case, premises=premises, caveats=[*caveats, *case.caveats])


def _incomplete(run: Run, recording: Recording) -> Iterator[Premise]:
    unclosed = f"It was not closed, so training may have gone on after round {run.last_round}."
    said = recording.problems if run.manifest.rounds else (*recording.problems, unclosed)
    if said:
        remedy = " ".join([*said, "Record the training again."])
        yield Premise.of("view", "failed", "the recording is incomplete", remedy)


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
