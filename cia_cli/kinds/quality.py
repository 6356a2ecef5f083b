"""How good the final model is on the held-out records, in all and at each site."""

from contextlib import nullcontext
from typing import get_args

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.references import is_reference, users_code
from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.data.labels import Values
from cia_cli.schema.documents.audit import SMALLEST_GROUP
from cia_cli.schema.documents.quality import SiteFigure, SiteQuality
from cia_cli.schema.metrics import Answers
from cia_cli.sources.predictions_case import PredictionsCase
from cia_cli.sources.run_case import RunCase


def metrics_of(case: RunCase) -> Figures:
    """The task's metrics by name, the main one first. It needs no attack."""
    return _figures(case, _held_out(case, _rows(case)))


def site_metrics(case: RunCase) -> list[SiteQuality]:
    """Each site that the data names. There are none if the held-out records are of no site."""
    places, names = case.sites_of(rows := _rows(case))
    if (places < 0).all():
        return []
    held, found = _held_out(case, rows), []
    for place, name in enumerate(names):
        count = int((inside := places == place).sum())
        metrics = _figures(case, held[inside]) if count >= SMALLEST_GROUP else {}
        found.append(SiteQuality(name=name, records=count, metrics=metrics))
    return found


def worst_sites(case: RunCase, sites: list[SiteQuality]) -> dict[str, SiteFigure]:
    """For each metric that some site has, the site with the worst value."""
    worst = {}
    for metric in case.task.metrics:
        having = ((site.name, site.metrics.get(metric.name)) for site in sites)
        if figures := [SiteFigure(**dict(each), site=name) for name, each in having if each]:
            pick = min if metric.higher_is_better else max
            worst[metric.name] = pick(figures, key=lambda each: each.value)
    return worst


def _rows(case: RunCase) -> Ints:
    return case.rows("evaluate", "calibrate", member=False)


def _held_out(case: RunCase, rows: Ints) -> HeldOut:
    records, labels = case.dataset.records[rows], case.dataset.encoding.labels
    if isinstance(case, PredictionsCase):
        outputs = case.stated_outputs[rows]
    else:
        outputs = case.signals.logits(case.rounds[-1].result(), records)
    spread = labels.scale[1] if isinstance(labels, Values) else 1
    return HeldOut(torch.tensor(outputs).double(), records.labels, case.units[rows], spread)


def _figures(case: RunCase, held: HeldOut) -> Figures:
    task, levels = case.task, get_args(Answers)
    answers = case.answers if isinstance(case, PredictionsCase) else levels[-1]
    if answers is None or not (len(held.groups) and np.isfinite(held.outputs.numpy()).all()):
        return dict.fromkeys(metric.name for metric in task.metrics)
    is_own = is_reference(case.profile.task or "")
    with users_code("Measuring the task's metrics") if is_own else nullcontext():
        found = task.figures(held)
    met = levels[: levels.index(answers) + 1]
    return {each.name: found[each.name] if each.needs in met else None for each in task.metrics}
