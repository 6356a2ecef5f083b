"""Finds a model's outputs among the columns of a table of predictions."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from cia_cli.base.arrays import Flags, Floats
from cia_cli.base.errors import InputError, listed
from cia_cli.core.task import Task
from cia_cli.data.labels import (
    Labels,
    fit_labels,
    plain_label,
    require_classes,
    require_learnable,
    require_no_misspelling,
)
from cia_cli.data.table import Table, is_array, is_string
from cia_cli.schema.profile import Profile, with_data

AUDITED = ""
"""The name of the model under audit, beside those of the reference models."""
INSIDER = "insider"
"""With a number, it names like models that did train on the row."""
_REFERENCE = re.compile(
    rf"(?i)((?:reference|ref|shadow)(?:[_ ]?\d+)?|(?-i:{INSIDER})\d+(?=_))(?:[_. ](.+))?"
)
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
# A reference model may have met no record of a class that has no more than this share.
_RARE = 0.02

Columns = Mapping[str, Mapping[str, str]]
"""One model's: by their word, and then by what follows it, such as a class."""


@dataclass(frozen=True, eq=False)
class Outputs:
    columns: tuple[str, ...]
    given: Floats
    """Records x outputs. A class is given as a probability of 1."""
    form: Literal["logits", "probabilities", "classes", "numbers"]
    of_flags: bool = False
    """Whether each output is about a label of its own, so that they need not sum to 1."""

    @property
    def values(self) -> Floats:
        """Logits or numbers, as a task takes them. A probability of 0 lies below all others."""
        if self.form in ("logits", "numbers"):
            return self.given
        return _log(self.given) - _log(1 - self.given) if self.of_flags else _log(self.given)

    @property
    def decimals(self) -> int | None:
        """How many they have, if only a few."""
        every = range(_MOST_DECIMALS + 1)
        fitting = (n for n in every if np.allclose(self.given.round(n), self.given, 1e-7, 0))
        return next(fitting, None)


def _log(shares: Floats) -> Floats:
    least = min(shares[shares > 0].min(initial=1) / 2, _LEAST_PROBABILITY)
    return np.asarray(np.log(shares.clip(max(least, np.finfo(float).tiny))))


def widened(given: Floats, own: Sequence[str], classes: Sequence[str], logits: bool) -> Floats:
    """From a model's `own` classes to all. One that it never met gets its lowest output."""
    wide = np.full((len(given), len(classes)), given.min() - 1 if logits else 0.0)
    places = {name: place for place, name in enumerate(classes)}
    wide[:, [places[name] for name in own]] = given
    return wide


def labels_and_outputs(
    table: Table, free: list[str], member: Flags, profile: Profile, task: Task
) -> tuple[Labels, dict[str, Outputs]]:
    """The labels, and by its name each model's outputs among the `free` columns."""
    if not (task.form.one_class or task.form.columns):
        raise InputError(
            f"--predictions is not for the task {profile.task}.",
            "Give classification, multi-label or regression.",
        )
    labels, models = fit_labels(table, profile.data, task, scaled=False), _columns_by_model(free)
    if profile.task is None:
        require_classes(labels.names, labels.column)
    if not task.form.one_class:
        require_learnable(labels, task)
        read = _number_outputs if task.form.continuous else _flag_outputs
        return labels, {n: read(table, each, labels.names, n) for n, each in models.items()}

    given = np.array(labels.names)[labels(table).numpy()]
    unseen = set(given[~member]) - set(given[member])
    names = _classes_in(table, models[AUDITED], labels.names, unseen)
    if not (profile.data.classes and len(names) == len(labels.names)):
        labels = replace(labels, names=names)
    require_learnable(labels, task)
    rare = {
        n for n, count in zip(*np.unique_counts(given), strict=True) if count <= _RARE * len(given)
    }
    rare |= set(labels.names) - set(given)
    outputs = {}
    for model, columns in models.items():
        own = _own_classes(table, columns, labels.names, unseen, rare if model else ())
        found = _class_outputs(table, columns, own, model)
        if model == AUDITED:
            require_no_misspelling(table.where, given, own, found.given.argmax(axis=1))
        wide = widened(found.given, own, labels.names, found.form == "logits")
        outputs[model] = replace(found, given=wide)
    return labels, outputs


def with_own_answers(table: Table, free: list[str], profile: Profile) -> tuple[Table, Profile]:
    """Labels each row with the class that the model names. The profile lists the classes."""
    columns, label = _columns_by_model(free)[AUDITED], profile.data.label
    if not (word := next((w for w in _WORDS if w in columns), None)):
        raise _no_outputs(table, AUDITED)
    named = [name for name in columns[word] if name and (word != "p" or name.isdecimal())]
    counted = map(str, range(_width(table, columns[word])))
    classes = profile.data.classes or (sorted(named) if len(named) > 1 else list(counted))
    if _names_a_class(table, word, columns[word]):
        raise InputError(
            f"{table.where} has no column '{label}', and a predicted class alone shows nothing.",
            "Name the column of labels with --label, or give each class's probability.",
        )
    answers = _class_outputs(table, columns, classes, AUDITED).given.argmax(axis=1)
    arrow = table.arrow.drop_columns([label] if label in table.arrow.column_names else [])
    arrow = arrow.append_column(label, pa.array(classes).take(answers))
    return Table(arrow, table.where), with_data(profile, classes=classes)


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


def _classes_in(
    table: Table, columns: Columns, labels: Sequence[str], unseen: Container[str]
) -> tuple[str, ...]:
    """The classes among the `labels`, and those that the model knows and no record has."""
    known = set(map(plain_label, labels))
    for word in filter(columns.__contains__, _WORDS):
        named = columns[word]
        if all(plain_label(name) in named or name in unseen for name in labels):
            others = named.keys() - known - {""}
            return (*labels, *sorted(each for each in others if word != "p" or each.isdecimal()))
        if "" in named and is_array(table.column(named[""]).type):
            counted = tuple(map(str, range(_width(table, named))))
            return counted if known <= set(counted) else tuple(labels)
    return tuple(labels)


def _own_classes(
    table: Table,
    columns: Columns,
    classes: Sequence[str],
    unseen: Container[str],
    rare: Container[str],
) -> Sequence[str]:
    """Those that the model has outputs for. It may lack the `unseen` and the `rare` ones."""
    seen = [name for name in classes if name not in unseen]
    for word in filter(columns.__contains__, _WORDS):
        if _names_a_class(table, word, named := columns[word]):
            break
        own = [name for name in classes if plain_label(name) in named]
        if len(own) > 1 and all(name in own or name in rare for name in seen):
            return own
        if (width := _width(table, named)) in (len(classes), len(seen)):
            return classes if width == len(classes) else seen
    return classes


def _width(table: Table, named: Mapping[str, str]) -> int:
    """How many classes those columns are for. A single number is for two."""
    in_one = "" in named and is_array(table.column(named[""]).type)
    return max(_numbers(table, [named[""]]).shape[1] if in_one else len(named.keys() - {""}), 2)


def _class_outputs(table: Table, columns: Columns, classes: Sequence[str], model: str) -> Outputs:
    keys, in_order = list(map(plain_label, classes)), list(map(str, range(len(classes))))
    for word in filter(columns.__contains__, _WORDS):
        named = columns[word]
        if set(keys) <= named.keys():
            return _scores(table, [named[key] for key in keys], word, len(keys))
        if named.keys() - {""} == set(in_order):
            return _scores(table, [named[key] for key in in_order], word, len(keys))
        if _names_a_class(table, word, named):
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
    return _by_label(table, columns, labels, model, ("prediction", "score"))[1]


def _flag_outputs(table: Table, columns: Columns, labels: Sequence[str], model: str) -> Outputs:
    word, found = _by_label(table, columns, labels, model, tuple(_WORDS))
    if not _are_shares(table, found.columns, found.given, word) or word == "logit":
        return replace(found, form="logits")
    return _shares(found.columns, found.given, of_flags=True)


def _by_label(
    table: Table, columns: Columns, labels: Sequence[str], model: str, words: Sequence[str]
) -> tuple[str, Outputs]:
    """A number for each of the `labels`, under the first of the `words` that has them."""
    for word in filter(columns.__contains__, words):
        for keys in (labels, [""], list(map(str, range(len(labels))))):
            if set(keys) <= columns[word].keys():
                chosen = [columns[word][key] for key in keys]
                if (given := _numbers(table, chosen)).shape[1] == len(labels):
                    return word, Outputs(tuple(chosen), given, "numbers")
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
    in_range = _are_shares(table, columns, given, word)
    as_logits = not in_range or (word == "logit" and not np.allclose(given.sum(axis=1), 1))
    if given.shape[1] == 1:
        given = np.hstack([-given / 2, given / 2] if as_logits else [1 - given, given])
        given = given[:, ::-1] if of_first else given
    return Outputs(tuple(columns), given, "logits") if as_logits else _shares(columns, given)


def _are_shares(table: Table, columns: Sequence[str], given: Floats, word: str) -> bool:
    # A sum in single precision can pass 1 by a hair.
    in_range = bool(given.min() >= 0 and given.max() <= 1 + 1e-6)
    if word in ("prob", "p") and not in_range:
        raise InputError(
            f"The probabilities {listed(columns)} of {table.where} run from {given.min():g} to "
            f"{given.max():g}.",
            "Give shares between 0 and 1. Name logits or log-probabilities logit_CLASS.",
        )
    return in_range


def _shares(columns: Sequence[str], given: Floats, of_flags: bool = False) -> Outputs:
    hard = np.isin(given, (0, 1)).all()
    return Outputs(
        tuple(columns), given.clip(0, 1), "classes" if hard else "probabilities", of_flags
    )


def _numbers(table: Table, columns: Sequence[str]) -> Floats:
    remedy = "Write plain numbers, with a column for each class."
    return np.hstack([table.matrix(name, remedy) for name in columns])


def _names_a_class(table: Table, word: str, named: Mapping[str, str]) -> bool:
    if word != "prediction" or not (column := named.get("")):
        return False
    kind = table.column(column).type
    return is_string(kind) or not (is_array(kind) or (_numbers(table, [column]) % 1).any())


def _no_outputs(table: Table, model: str) -> InputError:
    whose = f"the reference model {model}" if model else "the model"
    return InputError(
        f"{table.where} has no columns with the outputs of {whose}. It has {listed(table.names)}.",
        _REMEDY,
    )
