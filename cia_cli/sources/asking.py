"""Asks a fitted estimator, and its clones, for the finest outputs that they give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, listed, refusing
from cia_cli.data.labels import plain_label, require_no_misspelling
from cia_cli.data.outputs import widened
from cia_cli.data.samples import Sample

_METHODS = {"predict_proba": "prob", "decision_function": "logit", "predict": "prob"}
_TASKS = ("classification", "multi-label", "regression")


def names_of(labels: Any) -> list[str]:
    return [plain_label(str(label)) for label in labels]


@dataclass(frozen=True)
class Asking:
    task: str
    method: str
    classes: tuple[str, ...] = ()
    """In a classification: the estimator's own, and then those that only non-members have."""
    known: Any = None
    """The estimator's own classes, as it spells them."""

    @classmethod
    def of(cls, estimator: Any, sides: Sequence[Sample], task: str | None) -> "Asking":
        methods, members = [name for name in _METHODS if hasattr(estimator, name)], sides[0]
        kind = None
        with suppress(AttributeError, TypeError):  # It need not be scikit-learn's own.
            kind = get_tags(estimator).estimator_type
        if (
            not methods
            or isinstance(estimator, type)
            or kind not in (None, "classifier", "regressor")
        ):
            raise InputError(
                f"The estimator ({type(estimator).__name__}) is no classifier or regressor.",
                "Give a fitted model that has predict_proba, decision_function or predict. For a "
                "network in a file, use weights=.",
            )
        first = _called(estimator, methods[0], members)
        if task is None:
            has_classes = kind or hasattr(estimator, "classes_") or methods != ["predict"]
            if kind == "regressor" or (not has_classes and np.asarray(first).dtype.kind == "f"):
                task = "regression"
            else:
                task = "multi-label" if np.ndim(members.labels) > 1 else "classification"
        if task not in _TASKS:
            raise InputError(f"An estimator's task cannot be {task}.", f"Give {listed(_TASKS)}.")
        if members.labels is None and (task != "classification" or methods == ["predict"]):
            raise InputError(
                "The records have no labels, and this estimator's outputs show nothing without.",
                "Give pairs (X, y), or name the label's column with the setting data.label.",
            )
        if task != "classification":
            return cls(task, "predict" if task == "regression" else methods[0])
        return cls(task, methods[0])._with_classes(estimator, sides, first)

    @property
    def word(self) -> str:
        """What a table of predictions calls these outputs."""
        return "prediction" if self.task == "regression" else _METHODS[self.method]

    def audited(self, estimator: Any, side: Sample) -> Floats:
        said = _called(estimator, self.method, side)
        remedy = "Give an estimator that answers as scikit-learn's do, or a table of predictions."
        cause = f"What {self.method} gives for {side.table.where} cannot be used"
        with refusing(cause, remedy, ValueError, TypeError, KeyError, IndexError):
            return self._as_rows(estimator, said, len(side.table))

    def outputs(self, model: Any, inputs: Any, rows: int) -> Floats:
        """Records x outputs, in the same columns for every model."""
        return self._as_rows(model, getattr(model, self.method)(inputs), rows)

    def _with_classes(self, estimator: Any, sides: Sequence[Sample], said: Any) -> "Asking":
        known, labelled = getattr(estimator, "classes_", None), sides[0].labels is not None
        if isinstance(said, list) and np.ndim(said[0]) == 2:
            raise InputError("The estimator has several labels.", "Give y a column for each.")
        if known is None:
            width = max(np.asarray(said).size // len(sides[0].table), 2)
            known = np.unique(sides[0].labels.tolist()) if labelled else np.arange(width)
        own = names_of(known)
        asking = replace(self, classes=tuple(own), known=np.asarray(known))
        # An SVC can give a score for each pair of classes.
        if self.method == "decision_function" and np.shape(said)[1:] not in ((), (1,), (len(own),)):
            asking = replace(asking, method="predict")
        if not labelled:
            return asking
        if strangers := sorted(set(names_of(sides[0].labels)) - set(own)):
            raise InputError(
                f"The members have the label '{strangers[0]}', and the estimator's classes are "
                f"{listed(own)}.",
                "Give the records that trained it, with their labels as it got them.",
            )
        given = np.array(names_of(sides[1].labels))
        if unseen := sorted(set(given.tolist()) - set(own)):
            answers = asking.audited(estimator, sides[1]).argmax(axis=1)
            require_no_misspelling(sides[1].table.where, given, own, answers)
        return replace(asking, classes=(*own, *unseen))

    def _as_rows(self, model: Any, said: Any, rows: int) -> Floats:
        said = said.toarray() if sparse.issparse(said) else said
        if self.task == "multi-label" and isinstance(said, list) and np.ndim(said[0]) == 2:
            pairs = zip(said, model.classes_, strict=True)
            said = np.column_stack([each @ (np.asarray(flags) == 1) for each, flags in pairs])
        if self.task == "classification" and self.method == "predict":
            said = np.array(names_of(np.ravel(said)))[:, None] == np.array(self.classes)
        values = np.asarray(said, dtype=np.float64).reshape(rows, -1)
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinity")
        if self.task != "classification" or self.method == "predict":
            return values
        own, logits = names_of(getattr(model, "classes_", self.known)), self.word == "logit"
        if (values.shape[1], len(own)) == (1, 2):
            values = np.hstack([-values / 2, values / 2] if logits else [1 - values, values])
        if values.shape[1] != len(own):
            raise ValueError(f"it has {values.shape[1]} columns for {len(own)} classes")
        return widened(values, own, self.classes, logits)


def _called(estimator: Any, method: str, side: Sample) -> Any:
    cause = f"The estimator's {method} fails on {side.table.where}"
    remedy = "Give the records in the form, and with the columns, that it was fitted on."
    with refusing(cause, remedy, Exception), suppress(NotFittedError):
        return getattr(estimator, method)(side.inputs)
    raise InputError("The estimator is not fitted.", "Call its fit on the members first.")
