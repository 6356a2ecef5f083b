"""`cia fl train`: starts a simulated run, or resumes one."""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cia_cli import __version__
from cia_cli.data.sources import load_dataset, locate
from cia_cli.documents.training import TrainingDocument
from cia_cli.errors import InputError
from cia_cli.federation.plan import Plan
from cia_cli.federation.resumption import (
    require_same_defences,
    require_same_draw,
    require_same_training,
    warn_about_platform,
)
from cia_cli.federation.simulation import simulate
from cia_cli.files import require_disk, require_unused, runs_root, user_path
from cia_cli.models.architecture import size_in_bytes
from cia_cli.profile import DEFAULT_PROFILE, Profile, amended, is_training_key, load_profile
from cia_cli.progress import Listener, Note, silent
from cia_cli.runs.catalogue import find_run, newest_unfinished_run, reserve_run_folder
from cia_cli.runs.manifest import MANIFEST, Manifest, Simulation, read_manifest, require_sound
from cia_cli.runs.reader import training_data
from cia_cli.runs.stored import is_intact
from cia_cli.runs.writer import TAKEN_REMEDY, create_run, reopen_run

_LIBRARIES = ("torch", "numpy", "safetensors", "pyarrow", "pillow")
_SPARE_BYTES = 10**7
_IGNORED_BY_PARTITION = {
    "dirichlet": (),
    "iid": ("federation.alpha",),
    "column": ("federation.alpha", "federation.clients"),
}


def train(
    profile: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    progress: Listener = silent,
) -> TrainingDocument:
    """Trains a federation into a run folder.

    `profile` is a shipped name or a path, and `settings` overrides its dotted keys, such as
    {"federation.clients": 5}. `resume` goes on with `out`, or with the newest unfinished run.
    """
    settings = settings or {}
    if resume:
        folder = newest_unfinished_run() if out is None else find_run(out, progress)
        # A command killed before it wrote anything is resumed by running it.
        if (folder / MANIFEST).exists() or not (profile or any(map(is_training_key, settings))):
            return _resume(folder, profile, settings, progress)
        progress(Note(f"There is nothing to resume at {folder}, so the run starts there."))
    resolved = load_profile(profile or DEFAULT_PROFILE, settings)
    _require_effect(settings, resolved.federation.partition)
    return _start(resolved, None if out is None else user_path(out), progress)


def _require_effect(settings: Mapping[str, Any], partition: str) -> None:
    for key in _IGNORED_BY_PARTITION[partition]:
        if key in settings:
            raise InputError(
                f"{key} has no effect when the partition is '{partition}'.",
                "Leave it out, or use federation.partition=dirichlet.",
            )


def _start(profile: Profile, out: Path | None, listener: Listener) -> TrainingDocument:
    source = locate(profile.data.source)
    if not Path(source).is_absolute() and Path(profile.data.source).exists():
        local = profile.data.source
        listener(
            Note(f"Using the data set {source}. For the one at ./{local}, give --data ./{local}")
        )
    profile = amended(profile, {"data.source": source})
    if out:
        require_unused(out, TAKEN_REMEDY)
    plan = Plan.draw(profile, load_dataset(profile.data))
    _require_room(plan, out or runs_root(), rounds_done=0)
    defences = plan.defences.uses
    folder = out or reserve_run_folder(source)
    manifest = Manifest(
        created=datetime.now(UTC),
        libraries={"cia": __version__} | {name: version(name) for name in _LIBRARIES},
        architecture=plan.architecture,
        defences=defences,
        simulation=Simulation(
            profile=profile,
            data_fingerprint=plan.dataset.fingerprint,
            hardware=plan.runtime.description,
        ),
    )
    with create_run(folder, manifest) as writer:
        listener(Note(f"Training {folder} on {plan.runtime.description}"))
        writer.attach_truth(plan.truth)
        return simulate(plan, writer, listener)


def _resume(
    folder: Path, name: str | Path | None, settings: Mapping[str, Any], listener: Listener
) -> TrainingDocument:
    manifest = read_manifest(folder)
    stored = manifest.simulation.profile
    profile = amended(stored, settings) if name is None else load_profile(name, settings)
    require_same_training(folder, stored, profile)
    require_sound(folder, manifest)
    moved_to = None if profile.data.source == stored.data.source else profile.data.source
    plan = Plan.draw(profile, training_data(folder, manifest, moved_to))
    require_same_defences(folder, manifest, plan)
    with reopen_run(folder) as writer:
        require_same_draw(plan, writer)
        done = len(writer.markers)
        _require_room(plan, folder, done)
        listener(Note(f"Resuming {folder}, which has {done} of {len(plan.schedule)} rounds"))
        if done < len(plan.schedule):
            warn_about_platform(manifest, plan, listener)
            writer.discard_later_rounds()
        if not (writer.manifest.records and is_intact(folder, writer.manifest.records)):
            writer.attach_truth(plan.truth)
        return simulate(plan, writer, listener)


def _require_room(plan: Plan, folder: Path, rounds_done: int) -> None:
    models = (rounds_done == 0) + sum(1 + len(kept) for kept in plan.kept_updates[rounds_done:])
    if models:
        require_disk(
            folder,
            models * size_in_bytes(plan.start) + _SPARE_BYTES,
            "Free some space. A new run can also go to another disk with --out, or keep only "
            "each client's last update with --set storage.keep_updates=1.",
        )
