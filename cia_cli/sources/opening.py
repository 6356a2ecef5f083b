"""Opens a run as a case, by the source that it came from."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cia_cli.base.progress import Listener, Note
from cia_cli.base.references import is_reference, load_reference
from cia_cli.data.attached import with_further
from cia_cli.federation.adapting import as_adapted
from cia_cli.federation.train import run_named
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest
from cia_cli.runs.outputs import output_folder
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import (
    Profile,
    cache_gb_given,
    is_training_key,
    load_profile,
    movable_keys,
)
from cia_cli.sources.custom import with_own_premises
from cia_cli.sources.predictions import open_predictions
from cia_cli.sources.published import with_published
from cia_cli.sources.recorded import open_recorded
from cia_cli.sources.run_case import RunCase
from cia_cli.sources.simulated import open_simulated
from cia_cli.sources.trained import as_witnessed, settings_for
from cia_cli.training.augmentation import AUGMENT_FLAG


def open_case(
    name: str | Path | None,
    data: str | Path | None,
    settings: Mapping[str, Any] | None,
    listener: Listener,
    profile: Profile | None = None,
    output: Path | None = None,
) -> RunCase:
    """A `profile` replaces the run's own. It must describe the same training."""
    settings = {**(settings or {}), **({} if data is None else {"data.source": str(data)})}
    run = Run.open(find_run(name, listener), cache_gb_given(settings, profile), output)
    if not run.is_writable:
        listener(Note("The run is read-only, so it will not remember this command's settings."))
    if run.manifest.simulation:
        whole = profile and as_adapted(profile, run.manifest, {})
        case = open_simulated(run, run.manifest.simulation, settings, whole)
    elif run.manifest.recording and run.manifest.recording.predictions:
        case = open_predictions(run, run.manifest.recording.predictions, settings)
    elif run.manifest.recording and (trained := run.manifest.recording.trained):
        settings = settings_for(run, trained, settings)
        case = as_witnessed(open_recorded(run, run.manifest.recording, settings), trained)
    else:
        assert run.manifest.recording is not None
        case = with_own_premises(open_recorded(run, run.manifest.recording, settings))
    if is_reference(augment := case.profile.training.augment):
        load_reference(augment, AUGMENT_FLAG)
    dataset, truth = with_further(case.dataset, case.truth, case.profile)
    for note in dataset.notes if case.is_attached else ():
        listener(Note(note))
    case = replace(case, dataset=dataset, truth=truth, listener=listener)
    _ = case.participant  # A name that is no client's is refused before any work.
    run.bound_cache()
    return with_published(case)


def open_for_output(
    name: str | Path, out: str | Path | None, settings: Mapping[str, Any], listener: Listener
) -> RunCase:
    """For a command that leaves a report or plots, which go to the case's `run.output`."""
    output = output_folder(folder := find_run(name, listener), out, listener)
    return open_case(folder, None, settings, listener, output=output)


def open_new(folder: Path, settings: Mapping[str, Any], listener: Listener) -> RunCase:
    """A run that was just written. It is removed if it fails, so the command can be repeated."""
    try:
        return open_case(folder, None, settings, listener)
    except BaseException:
        shutil.rmtree(folder)
        raise


def open_after_training(
    run: str, profile: str | Path | None, settings: Mapping[str, Any], listener: Listener
) -> RunCase:
    """With the attacks' options as given now. A resumed run stores those that it began with."""
    simulation = read_manifest(Path(run)).simulation
    assert simulation is not None
    movable = movable_keys(simulation.profile)
    later = {k: v for k, v in settings.items() if k in movable or not is_training_key(k)}
    whole = load_profile(profile, settings) if profile and not run_named(profile) else None
    return open_case(run, None, later, listener, whole)
