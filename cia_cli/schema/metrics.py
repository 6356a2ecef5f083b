"""The metrics of a model's quality, and which of them each built-in task has."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

Answers = Literal["classes", "scores", "probabilities"]
"""What a model's outputs say: only its choice, also a ranking, or also how likely each class is."""


@dataclass(frozen=True)
class Metric:
    """One measure of a model's quality. A task lists its own in `more_metrics`.

    Args:
        name: Its key in the JSON and in a gate: lower-case letters, digits and underscores.
        higher_is_better: Whether a better model has more of it.
        code: `code(outputs, labels)` gives its value on those records.
        is_share: Whether it lies between 0 and 1.
        needs: The least that the outputs must say for it to be defined.
    """

    name: str
    _: KW_ONLY
    higher_is_better: bool
    code: Callable[[Any, Any], float] | None = None
    is_share: bool = False
    needs: Answers = "classes"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name == "epsilon":
            raise ValueError(f"{self.name!r} cannot name a metric, as mean_error could")


def _shares(*names: str) -> tuple[Metric, ...]:
    return tuple(Metric(name, higher_is_better=True, is_share=True) for name in names)


def _errors(*names: str) -> tuple[Metric, ...]:
    return tuple(Metric(name, higher_is_better=False) for name in names)


_ROC_AUC = Metric("roc_auc", higher_is_better=True, is_share=True, needs="scores")
_LOG_LOSS = Metric("log_loss", higher_is_better=False, needs="probabilities")

# The first of each is the task's main one, which is also its `quality`.
OF_CLASSES = (*_shares("accuracy", "balanced_accuracy", "macro_f1"), _ROC_AUC, _LOG_LOSS)
OF_FLAGS = (*_shares("micro_f1", "macro_f1", "exact_match"), _ROC_AUC, _LOG_LOSS)
OF_NUMBERS = (Metric("r2", higher_is_better=True), *_errors("mae", "rmse"))
OF_TOKENS = (*_shares("token_accuracy"), *_errors("perplexity"))
OF_PIXELS = (*_shares("mean_iou", "mean_dice", "pixel_accuracy"), _LOG_LOSS)
OF_TAGS = (*_shares("token_accuracy", "exact_match"), _LOG_LOSS)
OF_ANY_TASK = (Metric("quality", higher_is_better=True), *_errors("loss"))

METRICS = {
    metric.name: metric
    for its in (OF_CLASSES, OF_FLAGS, OF_NUMBERS, OF_TOKENS, OF_PIXELS, OF_TAGS, OF_ANY_TASK)
    for metric in its
}
"""All that are built in, by name."""
