"""Slips in a table of predictions. Each of them hides a leak, or makes one up."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import linear_sum_assignment

from cia_cli.data.predictions import Predictions
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.documents.premises import Premise
from cia_cli.stats.chance import chance_of_gap

_LEVEL, _SLACK = 0.001, 0.02
# With a gap in logits this small, a model is wrong on a third of the records or more.
_UNSURE, _FEWEST_UNSURE = 0.7, 15
_REMEDY = "Check that each row's outputs are its own, the order of the classes, and the units."


def about_labels(table: Predictions) -> Iterator[Premise]:
    """Whether the outputs, the labels and the member column belong together."""
    if not table.labelled:
        cause = "there are no labels, and an attacker who knows a record's label may find far more"
        remedy = "Give the true outcomes as the labels. --label names their column."
        yield Premise.of("power", "open", cause, remedy)
        yield from _reversed_members(table)
        return
    # Outputs that are not the records' own are most wrong on the members, as if reversed.
    yield from list(_mismatched_outputs(table)) or _reversed_members(table)
    yield from _labels_from_outputs(table)


def _mismatched_outputs(table: Predictions) -> Iterator[Premise]:
    members = table.dataset.records[: table.dataset.train_size]
    outputs, labels = members.stored[:, 0].numpy(), members.labels.numpy()
    if table.dataset.task.form.continuous:
        if ((outputs - labels) ** 2).mean(axis=0).sum() >= labels.var(axis=0).sum():
            cause = "the members' predictions are further off than their mean label is"
            yield Premise.of("model", "failed", cause, _REMEDY)
        return
    if table.dataset.task.form.one_class:
        sides = [(outputs[:, n] - outputs.mean(axis=1), labels == n) for n in np.unique(labels)]
        counts = np.zeros((outputs.shape[1],) * 2)
        np.add.at(counts, (labels, outputs.argmax(axis=1)), 1)
    else:
        sides = list(zip(outputs.T, labels.T > 0, strict=True))
        counts = labels.T @ (outputs > 0)
    # By ranks, since a model of a rare class may seldom name it and still know it.
    chances = [chance_of_gap(said, own, np.arange(len(own))) for said, own in sides]
    gain = counts[linear_sum_assignment(counts, maximize=True)].sum() - counts.trace()
    if gain > _SLACK * len(labels) + 3 * np.sqrt(counts.sum() - counts.trace()):
        cause = "the outputs suit the classes better in another order"
        yield Premise.of("model", "failed", cause, _REMEDY)
    elif min(chances) * len(chances) > _LEVEL:
        cause = "the members' outputs say next to nothing of their labels"
        remedy = f"{_REMEDY} Or else the model has learnt too little to judge."
        yield Premise.of("model", "failed", cause, remedy)


def _labels_from_outputs(table: Predictions) -> Iterator[Premise]:
    """A model is often wrong where it is unsure, unless its answers were saved as the labels."""
    records = table.dataset.records[table.dataset.train_size :]
    outputs, labels = records.stored[:, 0].numpy(), records.labels.numpy()
    if table.dataset.task.form.continuous:
        suspect = np.allclose(outputs, labels, rtol=1e-6)
    elif table.dataset.task.form.yes_or_no:
        suspect = (abs(outputs) < _UNSURE).sum() >= _FEWEST_UNSURE and (
            labels == (outputs > 0)
        ).all()
    else:
        second, first = np.sort(outputs, axis=1)[:, -2:].T
        unsure = (first - second < _UNSURE).sum() >= _FEWEST_UNSURE
        suspect = unsure and (outputs[np.arange(len(labels)), labels] == first).all()
    if suspect:
        cause = "every non-member's label is the model's own answer, even where it is unsure"
        yield Premise.of("model", "open", cause, "Give the true outcomes as the labels.")


def _reversed_members(table: Predictions) -> Iterator[Premise]:
    if 1 - _chance_of_gap(table, 0) < _LEVEL:
        cause = "the model fits the members worse than the non-members"
        remedy = (
            "Check that the member column is not reversed, and that both were predicted alike: by "
            "the final model, without dropout or augmentation."
        )
        yield Premise.of("members", "failed", cause, remedy)


def biased_references(table: Predictions) -> list[str]:
    """Those that can tell the members from the others. What they know is not the model's leak."""
    return [
        name
        for place, name in enumerate(table.references, start=1)
        if (1 - abs(1 - 2 * _chance_of_gap(table, place))) * len(table.references) < _LEVEL
    ]


def too_coarse(table: Predictions, exact: bool) -> Iterator[Premise]:
    """Finer outputs might show much more. `exact` says that the model has no finer ones."""
    if table.outputs.form == "classes":
        cause = "the outputs are classes alone, and the model's scores may give away much more"
        yield Premise.of("power", "open", cause, "Give unrounded probabilities or logits.")
        return
    size = table.dataset.train_size
    given, labels = table.outputs.given[size:], table.dataset.records.labels[size:].numpy()
    best = labels if table.dataset.task.form.columns else np.eye(given.shape[1])[labels]
    # The threshold then lies in a tie, where no member can stand out.
    if (share := (given == best).all(axis=1).mean()) > RATES[0] and not exact:
        cause = f"{share:.0%} of the non-members have a perfect output, which no member can beat"
        remedy = (
            "Give unrounded outputs, or logits. If the model has no finer ones, as a forest, say "
            "so with --set predictions.exact=true."
        )
        yield Premise.of("power", "open", cause, remedy)


def _chance_of_gap(table: Predictions, model: int) -> float:
    """Near 0 if that model fits the members better, and near 1 if it fits them worse."""
    member, groups = table.truth.member, table.dataset.groups
    units = np.arange(len(member)) if groups is None else np.unique(groups, return_inverse=True)[1]
    return chance_of_gap(table.margins(model, np.arange(len(member))), member, units)
