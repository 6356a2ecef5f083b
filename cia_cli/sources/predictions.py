"""`--predictions`: a run that names a table of predictions, and the case that it opens to."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.base.errors import InputError, listed
from cia_cli.base.files import user_path
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.stream import held
from cia_cli.data.named import locate
from cia_cli.data.predictions import Predictions
from cia_cli.data.table import Table, joined, read_parts
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import Architecture, Metrics, Recording
from cia_cli.schema.profile import CACHE_KEY, Profile, RecordsOptions, amended
from cia_cli.sources import prediction_slips as slips
from cia_cli.sources.estimator_case import OUTPUTS, reopened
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
    *("predictions.", "attack.seed", "membership.", "custom.", "runtime.", CACHE_KEY),
)


def run_of_predictions(file: str | Path, out: str | Path | None, settings: dict[str, Any]) -> Path:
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
    if stored.records.members == OUTPUTS:
        return reopened(run, stored, settings, _case_of)
    profile = _amended(stored, settings)
    parts = read_parts(locate(profile.records.members or ""), profile.data, "--predictions")
    return _case_of(run, joined(parts), profile)


def _case_of(run: Run, rows: Table, profile: Profile) -> PredictionsCase:
    task = task_named(profile.task)
    table = Predictions.read(rows, profile, task)
    dataset, records = table.dataset, table.dataset.records
    premises = [*_KNOWN, *slips.about_labels(table)]
    premises += slips.too_coarse(table, profile.predictions.exact)
    if biased := slips.biased_references(table):
        cause = f"the reference models {listed(biased)} tell members from non-members"
        remedy = (
            "They are left out. Either they trained on some of the rows, or the two sets differ "
            "in source."
        )
        premises.append(Premise.of("non-members", "failed", cause, remedy))
        dropped = [1 + table.references.index(name) for name in biased]
        kept = [place for place in range(records.stored.shape[1]) if place not in dropped]
        dataset = replace(dataset, records=replace(records, stored=records.stored[:, kept]))
    sides = records[: dataset.train_size], records[dataset.train_size :]
    members, others = ((side.stored[:, 0], side.labels) for side in sides)
    fit = Metrics(
        loss=float(task.precise_losses(*members).mean()),
        train_accuracy=task.measure(*members),
        test_accuracy=task.measure(*others),
    )
    if not table.labelled:
        sure = (float(each[0].softmax(dim=1).amax(dim=1).mean()) for each in (members, others))
        train, test = (Figure(value=each, low=0, high=1) for each in sure)
        fit = Metrics(loss=fit.loss, train_accuracy=train, test_accuracy=test)
    architecture = Architecture(
        name="predictions",
        input_shape=tuple(dataset.records.stored.shape[1:]),
        classes=len(dataset.classes),
        task=profile.task or "classification",
        labels=task.labels,
    )
    known = profile, dataset, table.truth, architecture, None, run, run.rounds(), fit
    return PredictionsCase(
        *known,
        tuple(premises),
        list(_caveats(table)),
        outputs=table.outputs,
        references=len(table.references) - len(biased),
        labelled=table.labelled,
    )


def _caveats(table: Predictions) -> Iterator[Caveat]:
    if table.outputs.form == "probabilities" and (decimals := table.outputs.decimals):
        yield Caveat.of(
            "rounded-outputs",
            f"The probabilities have only {decimals} decimal(s). If they were rounded, the model's "
            "own may give away more.",
        )
    if not table.labelled:
        yield Caveat.of(
            "no-labels",
            "There are no labels, so the attacks go by the model's confidence in its own answer. "
            "The figures by class are by that answer. The accuracy is unknown, and the mean "
            "confidence is shown in its place.",
        )
    elif table.dataset.task.form.one_class:
        labels, size = table.dataset.label_groups, table.dataset.train_size
        if (unseen := np.isin(labels[size:], labels[:size], invert=True)).any():
            yield Caveat.of(
                "unseen-class",
                f"{unseen.sum():,} non-members are of a class that no member has, and so are "
                "easy to tell from the members.",
            )
    if not table.references:
        yield Caveat.of(
            "no-references",
            "The table has no reference model. An attacker who trains one may recognise several "
            "times as many members.",
        )
