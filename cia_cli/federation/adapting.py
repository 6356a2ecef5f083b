"""Lets each defence change the settings that the user left unset, before a new run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cia_cli.base.errors import listed
from cia_cli.base.progress import Listener, Note
from cia_cli.base.settings import dotted, overridden
from cia_cli.federation.plan import Plan
from cia_cli.schema.documents.defences import DefenceUse
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import (
    Profile,
    amended,
    is_training_key,
    load_profile,
    setting,
    shipped_profiles,
)
from cia_cli.training.defences import Defences

IsFree = Callable[[str, str], bool]
"""Whether the defence of that name may change the setting with that key."""


def left_unset(source: str | Path | Profile, settings: Mapping[str, Any]) -> IsFree:
    """The user has set what the `settings` and their own file name.

    Any other profile was made without regard to a defence, unless it has that defence already.
    """
    given = _keys(settings)
    if isinstance(source, Profile):
        profile, heeded = source, source.defence
        if not any(map(is_training_key, given)):
            # Asked for as it is, such a profile repeats a training.
            return lambda defence, key: defence not in heeded
    else:
        profile = load_profile(source, settings)
        is_shipped = str(source) in shipped_profiles()
        heeded = (load_profile(source, {}) if is_shipped else profile).defence
    written = _keys(profile.model_dump(exclude_unset=True))
    return lambda defence, key: key not in given and not (defence in heeded and key in written)


def adapted(plan: Plan, is_free: IsFree, listener: Listener) -> tuple[Plan, tuple[DefenceUse, ...]]:
    """The plan as its defences want it, and their uses, which note what each has replaced."""
    replaced = {}
    for name in plan.profile.defence:
        (safeguard,) = Defences.of(plan.profile, [name]).safeguards
        wanted = safeguard.adapt(plan.outline, partial(is_free, name))
        now = partial(setting, plan.profile)
        changes = {k: v for k, v in wanted.items() if is_free(name, k) and v != now(k)}
        replaced[name] = {key: now(key) for key in changes}
        if changes:
            plan = Plan.draw(amended(plan.profile, changes), plan.dataset, plan.secret)
    uses = tuple(u.model_copy(update={"adapted": replaced[u.name]}) for u in plan.defences.uses)
    for use in uses:
        if taken := [f"{key}={setting(plan.profile, key)}" for key in use.adapted]:
            said = f"To suit {use.name}, this run has {listed(taken)}."
            listener(Note(f"{said} What you set yourself is never changed."))
    return plan, uses


def as_adapted(profile: Profile, manifest: Manifest, settings: Mapping[str, Any]) -> Profile:
    """The `profile` that a run was started with, after the changes that its defences made."""
    if manifest.simulation is None:
        return profile
    given, stored = _keys(settings), manifest.simulation.profile
    before = replaced_by([use for use in manifest.defences if use.name in profile.defence])
    keys = [key for key in before if key not in given and setting(profile, key) == before[key]]
    return amended(profile, {key: setting(stored, key) for key in keys}) if keys else profile


def replaced_by(uses: Sequence[DefenceUse]) -> dict[str, Any]:
    """The values that the run began with. Where two defences changed one, the first has it."""
    return {key: value for use in reversed(uses) for key, value in use.adapted.items()}


def _keys(settings: Mapping[str, Any]) -> set[str]:
    return set(dotted(overridden({}, settings)))
