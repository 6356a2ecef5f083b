"""Slips in a table of predictions. Each of them hides a leak, or makes one up."""

from collections.abc import Iterator

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment

from cia_cli.data.predictions import Predictions
from cia_cli.schema.documents.audit import RATES, Problem

_LEVEL, _SLACK = 0.001, 0.02
_REMEDY = "Check that each row's outputs are its own, the order of the classes, and the units."


def mismatched_outputs(table: Predictions) -> Iterator[Problem]:
    members = table.dataset.records[: table.dataset.train_size]
    outputs, labels = members.stored[:, 0].numpy(), members.labels.numpy()
    if table.dataset.task.labels == "numbers":
        if ((outputs - labels) ** 2).mean(axis=0).sum() >= labels.var(axis=0).sum():
            cause = "the members' predictions are further off than their mean label is"
            yield Problem(cause=cause, advice=_REMEDY)
        return
    # By ranks, since a model of a rare class may seldom name it and still know it.
    sides = ((outputs[:, n] - outputs.mean(axis=1), labels == n) for n in np.unique(labels))
    chances = [_chance(said[own], said[~own], "greater") for said, own in sides]
    counts = np.zeros((outputs.shape[1],) * 2)
    np.add.at(counts, (labels, outputs.argmax(axis=1)), 1)
    gain = counts[linear_sum_assignment(counts, maximize=True)].sum() - counts.trace()
    if gain > _SLACK * len(labels) + 3 * np.sqrt(counts.sum() - counts.trace()):
        yield Problem(cause="the outputs suit the classes better in another order", advice=_REMEDY)
    elif min(chances) * len(chances) > _LEVEL:
        yield Problem(
            cause="the members' outputs say next to nothing of their labels",
            advice=f"{_REMEDY} Or else the model has learnt too little to judge.",
        )


def reversed_members(table: Predictions) -> Iterator[Problem]:
    if _chance_of_gap(table, 0, "less") < _LEVEL:
        yield Problem(
            cause="the model fits the members worse than the non-members",
            advice="Check that the member column is not reversed, and that both were predicted "
            "alike: by the final model, without dropout or augmentation.",
        )


def biased_references(table: Predictions) -> list[str]:
    """Those that can tell the members from the others. What they know is not the model's leak."""
    return [
        name
        for place, name in enumerate(table.references, start=1)
        if _chance_of_gap(table, place, "two-sided") * len(table.references) < _LEVEL
    ]


def too_coarse(table: Predictions, exact: bool) -> str | None:
    """Why finer outputs might show much more. `exact` says that the model has no finer ones."""
    if table.outputs.form == "classes":
        return "the outputs are classes alone, and the model's scores may give away much more"
    size = table.dataset.train_size
    given, labels = table.outputs.given[size:], table.dataset.records.labels[size:].numpy()
    best = labels if table.outputs.form == "numbers" else np.eye(given.shape[1])[labels]
    # The threshold then lies in a tie, where no member can stand out.
    if (share := (given == best).all(axis=1).mean()) > RATES[0] and not exact:
        return f"{share:.0%} of the non-members have a perfect output, which no member can beat"
    return None


def _chance_of_gap(table: Predictions, model: int, side: str) -> float:
    member = table.truth.member
    margins = table.margins(model, np.arange(len(member)))
    return _chance(margins[member], margins[~member], side)


def _chance(first: np.ndarray, second: np.ndarray, side: str) -> float:
    if not (len(first) and len(second)):
        return 1
    return float(np.nan_to_num(stats.mannwhitneyu(first, second, alternative=side).pvalue, nan=1))
