"""Finds a stored run's secret, and checks that a resumed run is the run that was started."""

from importlib.metadata import version
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.progress import Listener, Note
from cia_cli.federation.plan import Plan
from cia_cli.runs.noise_secret import RemovedSecret, needs_secret, new_secret, read_secret
from cia_cli.runs.reader import Run
from cia_cli.runs.stored import fetch, is_intact
from cia_cli.runs.truth_table import encode_truth, same_truth
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import Profile, movable_keys, setting, training_settings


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


def require_same_training(folder: Path, stored: Profile, wanted: Profile) -> None:
    before, now = training_settings(stored), training_settings(wanted)
    movable = movable_keys(stored)
    for key in before | now:
        if key not in movable and now.get(key) != before.get(key):
            then, asked = setting(stored, key), setting(wanted, key)
            raise InputError(
                f"The run {folder} was started with {key}={then}, not {asked}.",
                "Resume it with no other options, or leave out --resume to start a new run.",
            )


def require_same_draw(plan: Plan, writer: RunWriter) -> None:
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


def require_same_defences(folder: Path, manifest: Manifest, plan: Plan) -> None:
    before, now = (
        ", ".join(f"{use.name} version {use.version} {use.options}" for use in uses)
        for uses in (manifest.defences, plan.defences.uses)
    )
    if before != now:
        raise InputError(
            f"The run {folder} was started with {before}, and would go on with {now}.",
            "Resume it with the plugins that started it, or train a new run.",
        )


def warn_about_platform(manifest: Manifest, plan: Plan, listener: Listener) -> None:
    assert manifest.simulation is not None
    before = f"{manifest.simulation.hardware} with torch {manifest.libraries['torch']}"
    now = f"{plan.runtime.description} with torch {version('torch')}"
    if before != now:
        listener(
            Note(
                f"The run was started on {before} and goes on on {now}. Rounding differs, so the "
                "weights will not be exactly those of an uninterrupted run."
            )
        )
