"""A fitted scikit-learn model, as a table of its predictions and those of its clones."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, refusing
from cia_cli.base.files import require_unused, user_path
from cia_cli.base.progress import Listener, Note
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.records import Records
from cia_cli.core.stream import held
from cia_cli.core.task import Task
from cia_cli.data.attached import FEWEST, GIVE_MORE, Attachment
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoding import Encoding
from cia_cli.data.guards import require_memory, within_budget
from cia_cli.data.labels import Labels, Values
from cia_cli.data.outputs import INSIDER
from cia_cli.data.predictions import not_encoded
from cia_cli.data.sample_features import described
from cia_cli.data.samples import Sample, stacked
from cia_cli.data.table import Table
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import Recording
from cia_cli.schema.profile import PredictionsOptions, Profile, RecordsOptions, amended
from cia_cli.sources import estimator_case as stored
from cia_cli.sources.asking import Asking, names_of
from cia_cli.sources.clones import Clones, NotCloned
from cia_cli.sources.estimator_premises import reproduced, stored_records
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.sources.weights import run_of_model
from cia_cli.tasks.catalogue import task_named
from cia_cli.threat.context import listed_model

_CLONES = 32
_OPEN = (
    *("seed", "task", "shadows.count", "data.label", "data.inputs"),
    *("data.client_column", "data.group_column", *stored.OPEN_LATER),
)
_START = Profile(
    records=RecordsOptions(members=stored.OUTPUTS, non_members=stored.OUTPUTS),
    predictions=PredictionsOptions(exact=True),
    runtime=RuntimeOptions(device="cpu"),
)
_LABELS = "\0labels"
"""A column's name that none of the user's has."""


def open_estimator(
    estimator: Any,
    members: Any,
    non_members: Any,
    out: str | Path | None,
    settings: Mapping[str, Any],
    listener: Listener,
    require_fitting: Callable[[Task], None] = lambda task: None,
) -> RunCase:
    """`require_fitting` may refuse the estimator's task, before any clone is trained."""
    for key in (key for key in settings if not key.startswith(_OPEN)):
        raise InputError(
            f"'{key}' has no meaning for an estimator.",
            "Leave it out. An estimator takes task, shadows.count, data.label, data.inputs, "
            "data.client_column and data.group_column.",
        )
    if out is not None:
        require_unused(user_path(out), "Choose another out.")
    profile = amended(_START, settings)
    sides = _read(estimator, {"members": members, "non_members": non_members}, profile)
    asking = Asking.of(estimator, sides, profile.task)
    require_fitting(task_named(asking.task))
    profile = profile.model_copy(update={"task": asking.task})
    audited = np.concatenate([asking.audited(estimator, side) for side in sides])
    inputs = stacked(*(side.inputs for side in sides))
    features, hashes = described(inputs)
    labels = _label_cells(sides, asking, audited)
    dataset = _dataset(sides, labels, hashes, asking, profile)

    outputs, premises = {asking.word: audited}, list(stored_records(estimator))
    notes = [f"The outputs are those of {asking.method}.", *dataset.notes[1:]]
    caveats = []
    try:
        clones = _clones(estimator, asking, inputs, sides, dataset)
        outputs |= _references(clones, dataset, audited, profile, premises, listener)
    except NotCloned as error:
        text = f"The estimator has no reference models, since {error}."
        listener(Note(f"{text} {error.__cause__ or ''}".strip()))
        more = "An attacker who trains one may recognise several times as many members."
        caveats.append(Caveat.of("no-references", f"{text} {more}"))

    name = type(estimator).__name__
    recording = Recording(source=f"a fitted {name}", view="model", predictions=profile)
    folder = run_of_model(held(listed_model(0)), recording, Path(name), out)
    try:
        table = _table(dataset, None if sides[0].labels is None else labels, outputs)
        stored.Facts(
            outputs=stored.store_outputs(folder, table),
            classes=list(asking.classes),
            group_column=dataset.group_column,
            repeating=dataset.repeating,
            notes=tuple(notes),
            premises=premises,
            caveats=caveats,
            records=dataset.records.fingerprint,
            gives_margins=asking.method == "decision_function",
        ).write(folder)
        case = open_case(folder, None, None, listener)
    except BaseException:
        shutil.rmtree(folder)
        raise
    assert isinstance(case, stored.EstimatorCase)
    return replace(case, inputs=replace(features, labels=dataset.records.labels))


def _read(estimator: Any, given: Mapping[str, Any], profile: Profile) -> list[Sample]:
    features = getattr(estimator, "feature_names_in_", None)
    # LightGBM makes up names for an array's columns, and XGBoost's may be None.
    features = [] if features is None or features[0] == "Column_0" else list(map(str, features))
    sides = [Sample.read(each, name, features, profile.data) for name, each in given.items()]
    for name, side, fewest in zip(given, sides, FEWEST.values(), strict=True):
        if len(side.table) < fewest:
            raise InputError(
                f"{name} has {len(side.table)} records, and needs {fewest} or more.",
                GIVE_MORE,
            )
        if side.labels is not None and (gaps := _gaps(side.labels)):
            raise InputError(f"{gaps:,} labels of {name} are empty.", "Fill or drop those rows.")
    if len({None if side.labels is None else side.labels.shape[1:] for side in sides}) > 1:
        raise InputError(
            "members and non_members are not labelled alike.",
            "Give both the same columns of labels, or give neither any.",
        )
    return sides


def _gaps(labels: Any) -> int:
    """As Python, NumPy and pandas write them."""
    cells = (each for each in labels.flat if not isinstance(each, str))
    return sum(str(each) in ("None", "nan", "<NA>") for each in cells)


def _label_cells(sides: Sequence[Sample], asking: Asking, audited: Floats) -> pa.Array:
    """Without labels, one class for all. Its use is to tell copies, whatever the model says."""
    if sides[0].labels is None:
        return pa.repeat(asking.classes[0], len(audited))
    if asking.classes:
        return pa.array([name for side in sides for name in names_of(side.labels)])
    remedy = "Give y as numbers, with a column for each of the estimator's outputs."
    with refusing("The labels do not suit the estimator", remedy, ValueError, TypeError):
        labels = np.concatenate([side.labels for side in sides]).astype(np.float64)
        if labels.size != audited.size:
            raise ValueError(f"it gives {audited.shape[1]} output(s) a record")
    if asking.task == "multi-label" and not np.isin(labels, (0, 1)).all():
        raise InputError(
            "y has several columns, and they hold more than 0 and 1.",
            "Audit one of the columns at a time, as a table of predictions.",
        )
    return _rows(labels.reshape(audited.shape))


def _dataset(
    sides: Sequence[Sample],
    labels: pa.Array,
    hashes: torch.Tensor,
    asking: Asking,
    profile: Profile,
) -> Dataset:
    """The records as hashes, with the people and the sites that their columns show."""
    size, task = len(sides[0].table), task_named(asking.task)
    tables = [
        Table(side.table.arrow.append_column(_LABELS, cells), side.table.where)
        for side, cells in zip(sides, (labels[:size], labels[size:]), strict=True)
    ]
    read = Labels(_LABELS, asking.classes)
    if not asking.classes:
        read = Values(_LABELS, tuple(map(str, range(labels.type.shape[0]))))
    both = Attachment(profile, tables, outputs=(_LABELS,))
    return both.dataset(Records.unlabelled(hashes), Encoding((), not_encoded, read), task, [""])


def _clones(
    estimator: Any, asking: Asking, inputs: Any, sides: Sequence[Sample], dataset: Dataset
) -> Clones:
    if sides[0].labels is None:
        raise NotCloned("there are no labels to train its clones on")
    if not asking.classes:
        labels = np.concatenate([side.labels for side in sides])
        return Clones(estimator, asking, inputs, labels, np.ones(len(labels), dtype=bool))
    places = dataset.label_groups
    labels = asking.known.take(places, mode="clip")
    return Clones(estimator, asking, inputs, labels, places < len(asking.known))


def _references(
    clones: Clones,
    dataset: Dataset,
    audited: Floats,
    profile: Profile,
    premises: list[Premise],
    listener: Listener,
) -> dict[str, Floats]:
    """Their columns, by name. What the clones show of the members is added to the `premises`."""
    count, size = max(profile.shadows.count or _CLONES, 2), dataset.train_size
    remedy = "Give fewer records, or lower the setting shadows.count."
    with within_budget(profile.runtime):
        require_memory(audited.nbytes * count, "The outputs of the estimator's clones", remedy)
    order, groups = dataset.in_content_order(np.arange(len(audited))), dataset.groups
    units = np.unique(dataset.records.stored if groups is None else groups, return_inverse=True)[1]
    references, insiders = clones.cross_fitted(order, units, size, count, profile.seed, listener)
    premises += reproduced(clones, size, audited, references[:, 0])
    return {
        f"{kind}{place + 1}_{clones.asking.word}": outputs[:, place]
        for kind, outputs in (("ref", references), (INSIDER, insiders))
        for place in range(outputs.shape[1])
    }


def _table(dataset: Dataset, labels: pa.Array | None, outputs: Mapping[str, Floats]) -> pa.Table:
    rows = np.arange(len(dataset.records))
    columns = {"member": rows < dataset.train_size, stored.COPY: dataset.content_rank}
    if labels is not None:
        columns[stored.LABEL] = labels
    if dataset.groups is not None:
        columns[stored.PERSON] = np.unique(dataset.groups, return_inverse=True)[1]
    if sites := dataset.sites:
        columns[stored.SITE] = pa.array([*sites, *[None] * (len(rows) - len(sites))])
    return pa.table(columns | {name: _rows(each) for name, each in outputs.items()})


def _rows(values: Floats) -> pa.Array:
    return pa.FixedShapeTensorArray.from_numpy_ndarray(values.copy(order="C"))
