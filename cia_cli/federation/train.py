"""Starts a simulated run, or resumes one."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import require_unused, runs_root, user_path
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.core.stream import Round
from cia_cli.data.labels import require_classes
from cia_cli.data.named import locate
from cia_cli.data.sources import load_dataset
from cia_cli.federation.adapting import IsFree, adapted, left_unset
from cia_cli.federation.plan import Plan
from cia_cli.federation.resumption import resume_run
from cia_cli.federation.simulation import require_memory, require_room, simulate
from cia_cli.models.bases import located
from cia_cli.runs.catalogue import find_run, newest_unfinished_run, reserve_run_folder
from cia_cli.runs.manifest import MANIFEST, read_manifest
from cia_cli.runs.noise_secret import new_secret
from cia_cli.runs.writer import TAKEN_REMEDY, RunWriter, create_run, new_manifest
from cia_cli.schema.documents.training import TrainingDocument
from cia_cli.schema.manifest import Simulation
from cia_cli.schema.profile import (
    Profile,
    RecordsOptions,
    amended,
    default_profile,
    is_training_key,
    load_profile,
    shipped_profiles,
    with_data,
)
from cia_cli.tasks.catalogue import task_named
from cia_cli.training.defences import Defences

_HIGH_FOR_ADAM = 0.01
# By a choice under `federation`: the settings that it ignores, and a choice that uses them.
_IGNORED = {
    ("partition", "iid"): (("federation.alpha",), "dirichlet"),
    ("partition", "column"): (("federation.alpha", "federation.clients"), "dirichlet"),
    ("protocol", "sgd"): (("training.local_epochs", "scenario.records"), "fedavg"),
    ("protocol", "fedavg"): (("federation.epochs",), "sgd"),
    ("protocol", "central"): (
        tuple(f"federation.{key}" for key in ("clients", "rounds", "epochs", "alpha", "fraction")),
        "fedavg",
    ),
}

Watch = Callable[[Plan], Callable[[RunWriter, Round], None] | None]
"""Given the plan of a new run, returns what is to be shown each of its rounds."""


def train_watched(
    profile: str | Path | Profile | None,
    settings: Mapping[str, Any],
    out: str | Path | None,
    resume: bool,
    progress: Listener,
    watch: Watch | None = None,
) -> TrainingDocument:
    if like := run_named(profile):
        if (simulation := read_manifest(like).simulation) is None:
            raise InputError(f"{like} was recorded, so it has no profile.", "Give a TOML file.")
        profile = simulation.profile  # This does not make the code that it names trusted.
    if resume:
        folder = newest_unfinished_run() if out is None else find_run(out, progress)
        # A command killed before it wrote anything is resumed by running it.
        if (folder / MANIFEST).exists() or not (profile or any(map(is_training_key, settings))):
            return resume_run(folder, profile, settings, progress)
        progress(Note(f"There is nothing to resume at {folder}, so the run starts there."))
    resolved = load_profile(profile := profile or default_profile(settings), settings)
    _require_effect(settings, resolved)
    if (options := resolved.training).optimiser != "sgd":
        if "training.momentum" in settings:
            progress(Note(f"training.momentum is for SGD, and {options.optimiser} ignores it."))
        rate = options.learning_rate
        if rate >= _HIGH_FOR_ADAM and "training.learning_rate" not in settings:
            progress(Note(f"The learning rate is {rate:g}; Adam's usual is 0.001."))
    new = None if out is None else user_path(out)
    return _start(resolved, left_unset(profile, settings), new, progress, watch)


def run_named(profile: object) -> Path | None:
    """The run that --profile names, if it names one and no shipped profile."""
    if not isinstance(profile, str | Path) or profile in shipped_profiles():
        return None
    return folder if ((folder := find_run(profile, silent)) / MANIFEST).exists() else None


def _require_effect(settings: Mapping[str, Any], profile: Profile) -> None:
    if profile.federation.epochs and "federation.rounds" in settings:
        raise InputError("federation.epochs and the number of rounds are both given.", "Keep one.")
    for (name, value), (keys, other) in _IGNORED.items():
        given = [key for key in keys if key in settings]
        if given and getattr(profile.federation, name) == value:
            raise InputError(
                f"{given[0]} has no effect when the {name} is '{value}'.",
                f"Leave it out, or use federation.{name}={other}.",
            )


def _start(
    profile: Profile, is_free: IsFree, out: Path | None, listener: Listener, watch: Watch | None
) -> TrainingDocument:
    source = locate(local := profile.data.source)
    if not Path(source).is_absolute() and Path(local).exists():
        said = f"Using the data set {source}. For the one at ./{local}, give --data ./{local}"
        listener(Note(said))
    profile = with_data(profile, source=source)
    if others := profile.data.non_members:
        profile = with_data(profile, non_members=locate(others))
    if base := profile.model.base:
        profile = amended(profile, {"model.base": located(base)})
    if out:
        require_unused(out, TAKEN_REMEDY)
    dataset = load_dataset(profile, task_named(profile.task))
    if profile.task is None:
        require_classes(dataset.classes, profile.data.label)
    secret_noise = not profile.seeded_noise and Defences.of(profile, profile.defence).may_add_noise
    plan = Plan.draw(profile, dataset, new_secret() if secret_noise else None)
    plan, defences = adapted(plan, is_free, listener)
    plan.require_private()
    require_room(plan, out or runs_root(), rounds_done=0)
    require_memory(plan, listener)
    manifest = new_manifest(
        architecture=plan.architecture,
        defences=defences,
        simulation=Simulation(
            profile=plan.profile.model_copy(update={"records": RecordsOptions()}),
            data_fingerprint=plan.dataset.fingerprint,
            hardware=plan.runtime.description,
            rounds=len(plan.schedule),
            secret_noise=secret_noise,
        ),
    )
    watcher = watch(plan) if watch else None
    folder = out or reserve_run_folder(source)
    with create_run(folder, manifest) as writer:
        listener(Note(f"Training {folder} on {plan.runtime.description}"))
        return simulate(plan, writer, listener, watcher and partial(watcher, writer))
