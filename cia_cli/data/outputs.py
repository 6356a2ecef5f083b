"""Finds a model's outputs among the columns of a table of predictions."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, listed
from cia_cli.core.task import Task
from cia_cli.data.labels import Labels, fit_labels, plain_label, require_classes, require_learnable
from cia_cli.data.table import Table, is_array, is_string
from cia_cli.schema.profile import Profile

AUDITED = ""
"""The name of the model under audit, beside those of the reference models."""
_REFERENCE = re.compile(r"(?i)((?:reference|ref|shadow)(?:[_ ]?\d+)?)(?:[_. ](.+))?")
# Where a table has several, the first says the most.
_WORDS = {
    "logit": "logits?",
    "prob": "probabilit(?:y|ies)|probas?|probs?",
    "p": r"p(?=$|[_. \d])",
    "score": "scores?|outputs?",
    "prediction": "predictions?|predicted|preds?",
}
_REMEDY = (
    "Name them prob_CLASS or logit_CLASS for each class, prob or logit for the second of two, or "
    "prediction for a class or, with --task regression, a number."
)
_LEAST_PROBABILITY, _MOST_DECIMALS = 0.01, 4

Columns = Mapping[str, Mapping[str, str]]
"""One model's: by their word, and then by what follows it, such as a class."""


@dataclass(frozen=True, eq=False)
class Outputs:
    columns: tuple[str, ...]
    given: Floats
    """Records x outputs. A class is given as a probability of 1."""
    form: Literal["logits", "probabilities", "classes", "numbers"]

    @property
    def values(self) -> Floats:
        """Logits or numbers, as a task takes them. A probability of 0 lies below all others."""
        if self.form in ("logits", "numbers"):
            return self.given
        least = min(self.given[self.given > 0].min(initial=1) / 2, _LEAST_PROBABILITY)
        return np.asarray(np.log(self.given.clip(max(least, np.finfo(float).tiny))))

    @property
    def decimals(self) -> int | None:
        """How many they have, if only a few."""
        every = range(_MOST_DECIMALS + 1)
        fitting = (n for n in every if np.allclose(self.given.round(n), self.given, 1e-7, 0))
        return next(fitting, None)


def labels_and_outputs(
    table: Table, free: list[str], profile: Profile, task: Task
) -> tuple[Labels, dict[str, Outputs]]:
    """The labels, and by its name each model's outputs among the `free` columns."""
    if not (task.form.one_class or task.form.continuous):
        raise InputError(
            f"--predictions is not for the task {profile.task}.",
            "Give classification or regression. Audit one label of several at a time.",
        )
    labels, models = fit_labels(table, profile.data, task, scaled=False), _columns_by_model(free)
    if profile.task is None:
        require_classes(labels.names, labels.column)
    if task.form.one_class:
        labels = replace(labels, names=_classes_in(table, models[AUDITED], labels.names))
    require_learnable(labels, task)
    read = _class_outputs if task.form.one_class else _number_outputs
    return labels, {name: read(table, each, labels.names, name) for name, each in models.items()}


def _columns_by_model(names: Sequence[str]) -> dict[str, Columns]:
    """A reference model's are named like the audited one's, after ref1_, ref2_ and so on."""
    models: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in names:
        model, rest = AUDITED, name
        if (found := _REFERENCE.fullmatch(name)) and (found[2] or found[1][-1].isdigit()):
            model, rest = found[1], found[2] or "prediction"
        for word, pattern in _WORDS.items():
            if found := re.fullmatch(rf"(?is)(?:y_?)?(?:{pattern})(?:[_. ]|(?=\d)|$)(.*)", rest):
                of = "" if found[1] in ("label", "class", "value") and word != "p" else found[1]
                models[model][word][plain_label(of)] = name
                break
    return {AUDITED: {}} | {model: dict(columns) for model, columns in models.items()}


def _classes_in(table: Table, columns: Columns, labels: Sequence[str]) -> tuple[str, ...]:
    """The classes among the `labels`, and those that the model knows and no record has."""
    known = set(map(plain_label, labels))
    for word in filter(columns.__contains__, _WORDS):
        if known <= (named := columns[word]).keys():
            others = named.keys() - known - {""}
            return (*labels, *sorted(each for each in others if word != "p" or each.isdecimal()))
        if "" in named and is_array(table.column(named[""]).type):
            counted = tuple(map(str, range(_numbers(table, [named[""]]).shape[1])))
            return counted if known <= set(counted) else tuple(labels)
    return tuple(labels)


def _class_outputs(table: Table, columns: Columns, classes: Sequence[str], model: str) -> Outputs:
    keys, in_order = list(map(plain_label, classes)), list(map(str, range(len(classes))))
    for word in filter(columns.__contains__, _WORDS):
        named = columns[word]
        if set(keys) <= named.keys():
            return _scores(table, [named[key] for key in keys], word, len(keys))
        if named.keys() - {""} == set(in_order):
            return _scores(table, [named[key] for key in in_order], word, len(keys))
        if "" in named and word == "prediction" and _holds_classes(table, named[""]):
            said = Labels(named[""], tuple(classes))(table).numpy()
            return Outputs((named[""],), np.eye(len(keys))[said], "classes")
        if "" in named:
            return _scores(table, [named[""]], word, len(keys))
        if len(keys) == 2 and len(named) == 1 and (of := next(iter(named))) in (*keys, "1"):
            return _scores(table, [named[of]], word, 2, of_first=of == keys[0])
        # Falling back on a column that says less would understate the leak.
        if word in ("logit", "prob"):
            raise InputError(
                f"The columns {listed(list(named.values()))} of {table.where} are not one for "
                f"each of the classes {listed(classes)}.",
                f"{_REMEDY} Columns that count from 0 follow the sorted classes, or data.classes.",
            )
    raise _no_outputs(table, model)


def _number_outputs(table: Table, columns: Columns, labels: Sequence[str], model: str) -> Outputs:
    for named in (columns[word] for word in ("prediction", "score") if word in columns):
        for keys in (labels, [""], list(map(str, range(len(labels))))):
            if set(keys) <= named.keys():
                chosen = [named[key] for key in keys]
                if (given := _numbers(table, chosen)).shape[1] == len(labels):
                    return Outputs(tuple(chosen), given, "numbers")
    raise _no_outputs(table, model)


def _scores(
    table: Table, columns: list[str], word: str, classes: int, of_first: bool = False
) -> Outputs:
    given, where = _numbers(table, columns), f"{listed(columns)} of {table.where}"
    if given.shape[1] != classes and (given.shape[1], classes) != (1, 2):
        raise InputError(
            f"The column {where} gives {given.shape[1]:,} number(s) a record, and there are "
            f"{classes:,} classes.",
            _REMEDY,
        )
    # A sum in single precision can pass 1 by a hair.
    in_range = given.min() >= 0 and given.max() <= 1 + 1e-6
    if word in ("prob", "p") and not in_range:
        raise InputError(
            f"The probabilities {where} run from {given.min():g} to {given.max():g}.",
            "Give shares between 0 and 1. Name logits or log-probabilities logit_CLASS.",
        )
    as_logits = not in_range or (word == "logit" and not np.allclose(given.sum(axis=1), 1))
    if given.shape[1] == 1:
        given = np.hstack([-given / 2, given / 2] if as_logits else [1 - given, given])
        given = given[:, ::-1] if of_first else given
    if as_logits:
        return Outputs(tuple(columns), given, "logits")
    hard = np.isin(given, (0, 1)).all()
    return Outputs(tuple(columns), given.clip(0, 1), "classes" if hard else "probabilities")


def _numbers(table: Table, columns: Sequence[str]) -> Floats:
    remedy = "Write plain numbers, with a column for each class."
    return np.hstack([table.matrix(name, remedy) for name in columns])


def _holds_classes(table: Table, column: str) -> bool:
    kind = table.column(column).type
    return is_string(kind) or not (is_array(kind) or (_numbers(table, [column]) % 1).any())


def _no_outputs(table: Table, model: str) -> InputError:
    whose = f"the reference model {model}" if model else "the model"
    return InputError(
        f"{table.where} has no columns with the outputs of {whose}. It has {listed(table.names)}.",
        _REMEDY,
    )
