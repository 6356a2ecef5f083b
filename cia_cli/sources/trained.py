"""A run that `RecordingCallback` wrote. It holds its own model, recipe and records."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from cia_cli.base.errors import InputError
from cia_cli.base.settings import dotted, overridden
from cia_cli.data.attached import FEWEST, read_side
from cia_cli.models.finished import settings_of
from cia_cli.runs import fed_rows
from cia_cli.runs.fed_rows import LABELS, MEMBERS, NON_MEMBERS, PIXELS, SAVED
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import Trained
from cia_cli.schema.profile import Profile, amended
from cia_cli.sources.like_members import like_members
from cia_cli.sources.remembered import ATTACHED, has_own_rows, profile_of
from cia_cli.sources.run_case import RunCase

# A loss in 16 bits differs by a few hundredths, and one of another model by far more.
_SLACK, _SHARE = 0.03, 0.03
_GIVE_BOTH = "Give the records with --members PATH and --non-members PATH."


def settings_for(run: Run, trained: Trained, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the run says of itself, with the `given` settings applied."""
    recording, given = run.manifest.recording, dotted(overridden({}, given))
    assert recording is not None
    is_new, said = not (run.folder / ATTACHED).exists(), dict[str, Any]()
    if is_new:
        said = settings_of(run.folder / SAVED, given)
    if is_new or "records.members" in given:
        recipe = trained.recipe.model_dump(exclude_defaults=True) if trained.recipe else {}
        # These count as the user's own words, so a run must not name code in them.
        recipe |= {"augment": "crop-flip"} if "augment" in recipe else {}
        said = {f"training.{key}": value for key, value in recipe.items()} | said
    said |= {key: value for key, value in given.items() if not is_new or key not in said}
    if "records.members" in given:
        return said
    if is_new:
        _require_members(run)
        said["records.members"] = str((run.folder / MEMBERS).resolve())
    profile = profile_of(run, recording, said)
    if not has_own_rows(run, profile):
        return said
    members = read_side(str(run.folder / MEMBERS), "--members", Profile())
    if PIXELS in members.names:
        said |= {"data.inputs": [PIXELS], "data.label": LABELS}
        said["data.preprocess"] = f"{fed_rows.__name__}:{fed_rows.as_fed.__name__}"
    if source := given.get("records.non_members"):
        profile = amended(profile, {"records.non_members": source})
        said["records.non_members"] = str(like_members(run, members, profile))
    elif is_new:
        said["records.non_members"] = str(_evaluation_rows(run))
    return said


def as_witnessed(case: RunCase, trained: Trained) -> RunCase:
    """With what is known because the callback saw the training."""
    caveats = [*case.caveats, *_remarks(case, trained)]
    if not has_own_rows(case.run, case.profile):
        return replace(case, caveats=caveats)
    members = Premise.of("members", "known", "the callback saw these records train the model")
    return replace(case, premises=(*case.premises, _model(case, trained), members), caveats=caveats)


def _model(case: RunCase, trained: Trained) -> Premise:
    """A base or a forward pass may have been changed in memory, which no saved file shows."""
    if then := list(trained.losses):
        now = case.signals.losses(case.rounds[-1].result(), case.dataset.records[: len(then)])
        if not np.abs(now - then).mean() <= _SLACK + _SHARE * np.mean(then):
            cause = (
                f"the model's loss on {len(then)} members is {now.mean():.3g} here, and was "
                f"{np.mean(then):.3g} in the trainer"
            )
            remedy = (
                "If the base was changed or quantised before the training, save it as it then was "
                "and give it with --base."
            )
            return Premise.of("model", "open", cause, remedy)
    return Premise.of(
        "model", "known", "the callback stored the model and its rows as they trained"
    )


def _remarks(case: RunCase, trained: Trained) -> Iterator[Caveat]:
    others = Path(case.profile.records.non_members or "")
    if trained.chosen_by_evaluation and others.name.startswith(Path(NON_MEMBERS).stem):
        yield Caveat.of(
            "chosen-by-evaluation",
            "The evaluation rows chose the best checkpoint, so it suits them a little better than "
            "strangers, and the figures may be slightly low. --non-members takes other records.",
        )
    if trained.other_checkpoints:
        yield Caveat.of(
            "other-checkpoints",
            f"The trainer's folder also held {trained.other_checkpoints:,} checkpoint(s) of an "
            "earlier training. They are not audited, so do not publish them.",
        )


def _require_members(run: Run) -> None:
    assert run.manifest.recording is not None
    if not (run.folder / MEMBERS).exists():
        unknown = (
            "They changed each time that they were read, as with augmentation, and either not all "
            "of them trained or there is no evaluation set with a transform to read them by."
        )
        why = " ".join(run.manifest.recording.problems) or unknown
        raise InputError(f"The run {run.folder} holds no training rows. {why}", _GIVE_BOTH)


def _evaluation_rows(run: Run) -> Path:
    path, fewest = (run.folder / NON_MEMBERS).resolve(), FEWEST["--non-members"]
    if (count := pq.read_metadata(path).num_rows if path.exists() else 0) < fewest:
        raise InputError(
            f"The audit needs {fewest} or more records that did not train the model, and the "
            f"trainer's evaluation set had {count}.",
            "Give records from the same source, in the training set's columns, with "
            "--non-members PATH.",
        )
    return path
