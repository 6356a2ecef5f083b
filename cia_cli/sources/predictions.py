"""`--predictions`: a run that names a table of predictions, and the case that it opens to."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError, listed
from cia_cli.base.files import user_path
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.stream import held
from cia_cli.data.predictions import Predictions
from cia_cli.data.sources import locate
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import Architecture, Metrics, Recording
from cia_cli.schema.profile import Profile, RecordsOptions, amended
from cia_cli.sources.prediction_slips import (
    biased_references,
    labels_from_outputs,
    mismatched_outputs,
    reversed_members,
    too_coarse,
)
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.sources.weights import run_of_model
from cia_cli.tasks.catalogue import task_named
from cia_cli.threat.context import listed_model

_KNOWN = (
    Premise.of("model", "known", "the table's outputs are what is audited"),
    Premise.of("view", "known", "this adversary holds the outputs alone"),
)
_OPEN = (
    *("task", "data.label", "data.classes", "data.client_column", "data.group_column"),
    *("predictions.", "attack.seed", "membership.", "custom.", "runtime."),
)


def run_of_predictions(
    file: str | Path, out: str | Path | None, settings: Mapping[str, Any]
) -> AbstractContextManager[Path]:
    """The run keeps the `settings` and the table's path, and none of its rows."""
    if not (path := user_path(file).resolve()).exists():
        raise InputError(f"There is no file of predictions {file}.", "Check the path.")
    both = RecordsOptions(members=str(path), non_members=str(path))
    profile = _amended(Profile(records=both, runtime=RuntimeOptions(device="cpu")), settings)
    source = f"the predictions in {path.name}"
    recording = Recording(source=source, view="model", predictions=profile)
    return run_of_model(held(listed_model(0)), recording, path, out)


def _amended(stored: Profile, settings: Mapping[str, Any]) -> Profile:
    for key in (key for key in settings if not key.startswith(_OPEN)):
        raise InputError(
            f"'{key}' is for a model or its training, and --predictions has neither.",
            "Leave it out. A table of predictions takes --task, --label, --client-column and "
            "--group-column.",
        )
    return amended(stored, settings)


def open_predictions(run: Run, stored: Profile, settings: Mapping[str, Any]) -> PredictionsCase:
    """The `stored` profile has the table as its members and its non-members."""
    profile = _amended(stored, settings)
    task = task_named(profile.task)
    table = Predictions.read(locate(profile.records.members or ""), profile, task)
    dataset, records = table.dataset, table.dataset.records
    # Outputs that are not the records' own are most wrong on the members, as if reversed.
    premises = [*_KNOWN, *(list(mismatched_outputs(table)) or reversed_members(table))]
    premises += [*labels_from_outputs(table), *too_coarse(table, profile.predictions.exact)]
    if biased := biased_references(table):
        cause = f"the reference models {listed(biased)} tell members from non-members"
        remedy = (
            "They are left out. Either they trained on some of the rows, or the two sets differ "
            "in source."
        )
        premises.append(Premise.of("non-members", "failed", cause, remedy))
        kept = [0, *(1 + n for n, name in enumerate(table.references) if name not in biased)]
        dataset = replace(dataset, records=replace(records, stored=records.stored[:, kept]))
    sides = records[: dataset.train_size], records[dataset.train_size :]
    members, others = ((side.stored[:, 0], side.labels) for side in sides)
    fit = Metrics(
        loss=float(task.precise_losses(*members).mean()),
        train_accuracy=task.measure(*members),
        test_accuracy=task.measure(*others),
    )
    architecture = Architecture(
        name="predictions",
        input_shape=tuple(dataset.records.stored.shape[1:]),
        classes=len(dataset.classes),
        task=profile.task or "classification",
        labels=task.labels,
    )
    known = profile, dataset, table.truth, architecture, None, run, run.rounds(), fit
    return PredictionsCase(*known, tuple(premises), list(_caveats(table)), outputs=table.outputs)


def _caveats(table: Predictions) -> Iterator[Caveat]:
    if table.outputs.form == "probabilities" and (decimals := table.outputs.decimals):
        yield Caveat.of(
            "rounded-outputs",
            f"The probabilities have only {decimals} decimal(s). If they were rounded, the model's "
            "own may give away more.",
        )
    if not table.references:
        yield Caveat.of(
            "no-references",
            "The table has no reference model. An attacker who trains one may recognise several "
            "times as many members.",
        )
