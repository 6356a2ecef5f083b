"""The settings of a recorded run, which it keeps so that the next command needs none."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path, write_atomically
from cia_cli.base.references import HUB_PREFIX, is_on_hub
from cia_cli.base.settings import overridden, validated
from cia_cli.data.named import locate
from cia_cli.models.bases import located
from cia_cli.models.saved import copy_description, is_adapter
from cia_cli.runs.fed_rows import MEMBERS, RECORDS, SAVED
from cia_cli.runs.reader import Run
from cia_cli.schema.manifest import Recording
from cia_cli.schema.profile import Profile, StoredProfile, amended, is_training_key

ATTACHED = "attached.json"
_OPEN_IF_RECORDED = ("task", "data", "model", "training", "defence", "records")


def profile_of(run: Run, recording: Recording, settings: Mapping[str, Any]) -> Profile:
    """With the `settings` applied. A fine-tune is described by a copy of its folder in the run."""
    profile = amended(_remembered(run, recording, settings), settings)
    model, own = profile.model, (run.folder / SAVED).resolve()
    changed: dict[str, Any] = {}
    if model.base:
        changed = {"base": located(model.base), "lost_base": None}
    if model.saved:
        if "model.saved" in settings and (given := user_path(model.saved).resolve()) != own:
            copy_description(given, own)
        changed["saved"] = str(own)
        if is_on_hub(changed.get("base", "")):
            changed["name"] = changed["base"]
        elif is_adapter(own):
            raise InputError(
                "An adapter's base must be a model of transformers, with its config.",
                "Name it with --base hf:ID or --base FOLDER.",
            )
        elif recording.trained:
            changed["name"] = f"{HUB_PREFIX}{own}"
    return profile.model_copy(update={"model": model.model_copy(update=changed)})


def remember(run: Run, profile: Profile) -> None:
    if not run.is_writable:
        return
    kept = profile.model_dump(mode="json", include=set(_OPEN_IF_RECORDED), exclude_defaults=True)
    paths = kept["records"].keys() & {"members", "non_members", "canaries"}
    kept["records"] |= {key: _from_anywhere(run, kept["records"][key]) for key in paths}
    kept["records"]["unknown"] = None
    kept.setdefault("data", {})["encoding"] = profile.data.encoding
    if profile.model.saved:
        kept["model"]["saved"] = SAVED
    write_atomically(run.folder / ATTACHED, json.dumps(kept, indent=2).encode())


def has_own_rows(run: Run, profile: Profile) -> bool:
    """Whether the members are those that the callback stored."""
    recording, own = run.manifest.recording, str((run.folder / MEMBERS).resolve())
    return bool(recording and recording.trained) and profile.records.members == own


def _from_anywhere(run: Run, source: str) -> str:
    """The run's own records are named within it, so that it can be moved."""
    path = Path(found := locate(source))
    is_own = path.parent == (run.folder / RECORDS).resolve()
    return f"{RECORDS}/{path.name}" if is_own else found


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
    path = run.folder / ATTACHED
    named: dict[str, Any] = {"model.name": recording.model or "auto"}
    named["data.preprocess"] = recording.preprocess
    anew = "records.members" in settings
    if path.exists() and (not anew or (run.folder / SAVED).is_dir()):
        stored = _stored(path)
        if not anew:
            own = {k: v for k, v in stored.records if str(v).startswith(f"{RECORDS}/")}
            own = {key: str((run.folder / value).resolve()) for key, value in own.items()}
            return stored.model_copy(update={"records": stored.records.model_copy(update=own)})
        # What a fine-tune's folder said of itself holds for any records.
        named |= {"task": stored.task} | {f"model.{key}": value for key, value in stored.model}
    return validated(Profile, overridden({}, named))


def _stored(path: Path) -> Profile:
    try:
        return TypeAdapter(StoredProfile).validate_json(path.read_bytes())
    except ValueError as error:
        raise InputError(
            f"{path} is truncated or malformed.",
            "Give --members and --non-members again. For a fine-tune, audit its folder again.",
        ) from error
