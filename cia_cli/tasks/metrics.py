"""The built-in tasks' metrics. scikit-learn gives the values, and `stats` the intervals."""

from collections.abc import Callable

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.task import Task
from cia_cli.schema.documents.base import Figure
from cia_cli.stats.intervals import share_by_group
from cia_cli.stats.quality import aucs, error, mean_error, ratios


def of_classes(held: HeldOut) -> Figures:
    from sklearn.metrics import recall_score

    classes, groups = np.arange(held.outputs.shape[1]), held.groups
    true = held.labels.numpy()[:, None] == classes
    said = held.outputs.argmax(dim=1).numpy()[:, None] == classes
    ranked = held.outputs.log_softmax(dim=1).numpy(), true
    if len(classes) == 2:
        # Both classes have the same AUC, and a margin does not round to a tie.
        ranked = held.outputs.diff(dim=1).numpy(), true[:, 1:]
    recalls = _macro(recall_score, true, said, true.any(axis=0))
    return {
        "accuracy": share_by_group((true & said).any(axis=1), groups),
        "balanced_accuracy": ratios(true & said, true, groups).mean(recalls),
        "macro_f1": _macro_f1(true, said, groups),
        "roc_auc": _roc_auc(*ranked, groups),
    }


def of_flags(held: HeldOut) -> Figures:
    true, said, groups = held.labels.numpy() > 0, held.outputs.numpy() > 0, held.groups
    overlap, union = (each.sum(axis=1, keepdims=True) for each in (true & said, true | said))
    return {
        "micro_f1": ratios(overlap, union, groups).as_f1().mean(),
        "macro_f1": _macro_f1(true, said, groups),
        "exact_match": share_by_group((true == said).all(axis=1), groups),
        "roc_auc": _roc_auc(held.outputs.numpy(), true, groups),
    }


def of_numbers(held: HeldOut) -> Figures:
    """Each is the mean over the outputs, and the errors are in the labels' own units."""
    from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

    true, said = (each.double().numpy() * held.spread for each in (held.labels, held.outputs))
    missed, spread = (true - said) ** 2, (true - true.mean(axis=0)) ** 2

    def figure(value: float, moved: Floats) -> Figure | None:
        return error(
            float(value), (moved - moved.mean(axis=0)).mean(axis=1) / len(true), held.groups
        )

    r2, squares = None, missed.mean(axis=0)
    if np.ptp(true, axis=0).all():
        variances = spread.mean(axis=0)
        moved = (missed - squares / variances * spread) / variances
        if left := figure(1 - r2_score(true, said), moved):
            r2 = Figure(value=1 - left.value, low=1 - left.high, high=1 - left.low)
    slopes = np.divide(0.5, np.sqrt(squares), out=np.zeros_like(squares), where=squares > 0)
    return {
        "r2": r2,
        "mae": figure(mean_absolute_error(true, said), np.abs(true - said)),
        "rmse": figure(root_mean_squared_error(true, said), missed * slopes),
    }


def log_loss(task: Task, held: HeldOut) -> Figures:
    """From the logits, since scikit-learn would cap the loss of a confident error."""
    losses = task.precise_losses(held.outputs, held.labels).numpy()
    return {"log_loss": mean_error(losses, held.groups)}


def share_of(hits: Floats, trials: Floats, groups: Ints) -> Figure | None:
    """Where each record has several trials, such as its tokens."""
    return ratios(hits[:, None], trials[:, None], groups).mean()


def _macro_f1(true: Flags, said: Flags, groups: Ints) -> Figure | None:
    """Over the labels that occur or are predicted."""
    from sklearn.metrics import f1_score

    if not (occurring := (true | said).sum(axis=0) > 0).any():
        return None
    value = _macro(f1_score, true, said, occurring)
    return ratios(true & said, true | said, groups).as_f1().mean(value)


def _roc_auc(scores: Floats, true: Flags, groups: Ints) -> Figure | None:
    """Each label against the rest, over those that some records have and some lack."""
    from sklearn.metrics import roc_auc_score

    if not (mixed := true.any(axis=0) & ~true.all(axis=0)).any():
        return None
    scores, true = scores[:, mixed], true[:, mixed]
    return aucs(scores, true, groups).mean(float(roc_auc_score(true.squeeze(), scores.squeeze())))


def _macro(metric: Callable[..., float], true: Flags, said: Flags, among: Flags) -> float:
    # With a blank column, since scikit-learn reads a single one as two classes.
    padded = (np.pad(each, ((0, 0), (0, 1))) for each in (true, said))
    return float(metric(*padded, labels=np.flatnonzero(among), average="macro"))
