"""Resumes a run, once its secret is found and it is shown to be the run that was started."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.progress import Listener, Note
from cia_cli.data.named import locate
from cia_cli.federation.adapting import as_adapted
from cia_cli.federation.plan import Plan
from cia_cli.federation.simulation import require_memory, require_room, simulate
from cia_cli.runs.manifest import last_number, read_manifest, require_sound
from cia_cli.runs.noise_secret import RemovedSecret, needs_secret, new_secret, read_secret
from cia_cli.runs.reader import Run, training_data
from cia_cli.runs.stored import fetch, is_intact
from cia_cli.runs.truth_table import encode_truth, same_truth
from cia_cli.runs.writer import RunWriter, reopen_run
from cia_cli.schema.documents.training import TrainingDocument
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import (
    Profile,
    amended,
    encoded_like,
    load_profile,
    movable_keys,
    setting,
    training_settings,
    with_data,
)


def resume_run(
    folder: Path, name: str | Path | Profile | None, settings: Mapping[str, Any], listener: Listener
) -> TrainingDocument:
    manifest = read_manifest(folder)
    if manifest.simulation is None:
        raise InputError(
            f"{folder} was recorded from another program, so cia cannot go on with it.",
            "Audit it as it is.",
        )
    stored = manifest.simulation.profile
    profile = amended(stored, settings) if name is None else load_profile(name, settings)
    profile = as_adapted(encoded_like(stored, profile), manifest, settings)
    _require_same_training(folder, stored, profile)
    require_sound(folder, manifest)
    if profile.data.source != stored.data.source:
        profile = with_data(profile, source=locate(profile.data.source))
    dataset = training_data(folder, manifest.simulation, profile)
    plan = Plan.draw(profile, dataset, secret_of(folder, manifest), manifest.architecture)
    plan = plan.as_begun(manifest.defences)
    _require_same_defences(folder, manifest, plan)
    with reopen_run(folder) as writer:
        _require_same_draw(plan, writer)
        done = last_number(writer.markers)
        if done < len(plan.schedule) and profile.scenario.active:
            listener(Note("The active attacker's own head is not stored, so training starts over."))
            done, writer.markers = 0, []
        require_room(plan, folder, done)
        listener(Note(f"Resuming {folder}, which has {done} of {len(plan.schedule)} rounds"))
        if done < len(plan.schedule):
            plan.require_secret()
            require_memory(plan, listener)
            _warn_about_platform(manifest, plan, listener)
            writer.discard_later_rounds()
        return simulate(plan, writer, listener)


def secret_of(folder: Path, manifest: Manifest) -> bytes | RemovedSecret | None:
    """What the run's defences draw from, as `Plan.draw` takes it."""
    if not (manifest.simulation and manifest.simulation.secret_noise):
        return None
    if manifest.records is None:
        # The run was stopped before it had stored anything that depends on a secret.
        return new_secret()
    if secret := read_secret(folder):
        return secret
    if manifest.rounds is None:
        raise needs_secret(folder)
    return RemovedSecret(folder, Run.open(folder).truth())


def _require_same_training(folder: Path, stored: Profile, wanted: Profile) -> None:
    before, now = training_settings(stored), training_settings(wanted)
    movable = movable_keys(stored)
    for key in before | now:
        if key not in movable and now.get(key) != before.get(key):
            then, asked = setting(stored, key), setting(wanted, key)
            raise InputError(
                f"The run {folder} was started with {key}={then}, not {asked}.",
                "Resume it with no other options, or leave out --resume to start a new run.",
            )


def _require_same_draw(plan: Plan, writer: RunWriter) -> None:
    """NumPy may draw otherwise from one seed in another version. Non-members would then train."""
    folder, file = writer.folder, writer.manifest.records
    table = encode_truth(plan.truth)
    same_records = (
        file is None
        or file.holds(table)
        or (is_intact(folder, file) and same_truth(fetch(folder, file), table))
    )
    same_clients = all(m.participants == plan.schedule[m.number - 1] for m in writer.markers)
    if not (same_records and same_clients):
        libraries = writer.manifest.libraries
        then = ", ".join(f"{name} {libraries[name]}" for name in ("cia", "numpy", "pyarrow"))
        raise InputError(
            f"The run {folder} cannot be resumed: its seed no longer gives its split.",
            f"Resume it with the versions that started it ({then}), or train a new run.",
        )


def _require_same_defences(folder: Path, manifest: Manifest, plan: Plan) -> None:
    before, now = (
        ", ".join(f"{use.name} version {use.version} {use.options}" for use in uses)
        for uses in (manifest.defences, plan.defences.uses)
    )
    if before != now:
        raise InputError(
            f"The run {folder} was started with {before}, and would go on with {now}.",
            "Resume it with the plugins that started it, or train a new run.",
        )


def _warn_about_platform(manifest: Manifest, plan: Plan, listener: Listener) -> None:
    assert manifest.simulation is not None
    before = f"{manifest.simulation.hardware} with torch {manifest.libraries['torch']}"
    now = f"{plan.runtime.description} with torch {version('torch')}"
    inexact = "the weights may not be exactly those of an uninterrupted run."
    if before != now:
        moved = f"The run was started on {before} and goes on on {now}."
        listener(Note(f"{moved} Rounding differs, so {inexact}"))
    elif plan.runtime.accelerated:
        listener(Note(f"A GPU's rounding can differ from one training to the next, so {inexact}"))
