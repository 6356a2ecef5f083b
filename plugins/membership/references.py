"""Attacks that compare the model with models that did not train on the record."""

from typing import Any

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from cia_cli.plugin import AttackContext, Floats, NotApplicableError, Records

from . import LiraOptions, RmiaOptions

_POOLED_OVER = 1000
# The usual variance counts as much as this many models do.
_PRIOR = 4
_LEAST_VARIANCE = 1e-24
_LEAST_USUAL = 1e-300
_FOR_THE_UNIT = 1000


def lira(context: AttackContext, candidates: Records, options: LiraOptions) -> Floats:
    """The likelihood-ratio attack (Carlini et al., arXiv 2112.03570).

    A record's logit margin is about normal among models that did not train on it. The score is the
    target's margin as a z-score under that normal, so an easy record does not pass for a member.

    With few shadows one variance serves all records. Departure: it is pooled over the attacker's
    own records, so that no candidate's score depends on another. There is no augmentation.

    Where there are also models that did train on each record, it is the paper's online attack:
    the log of the ratio of the margin's likelihoods under the two normals.
    """
    model = context.view.final_model()
    if min(len(context.insiders()), len(context.references())) > 1:
        sides = context.insiders(), context.references()
        inside, outside = (_log_likelihoods(context, each, candidates) for each in sides)
        return inside - outside
    out, own = _shadow_margins(context, candidates, context.own_records[:_POOLED_OVER])
    if out.shape[1] >= options.pool_below:
        variance = out.var(axis=1, ddof=1)
    else:
        freedom = np.maximum(own.count(axis=1) - 1, 0).sum()
        variance = (own.anom(axis=1) ** 2).sum() / freedom if freedom else 1
    margins = context.signals.margins(model, candidates)
    return np.asarray((margins - out.mean(axis=1)) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE)))


def _log_likelihoods(context: AttackContext, models: list[Any], candidates: Records) -> Floats:
    """Of the target's margins among those of the `models`.

    A few models say little of a record's variance, so it is drawn towards the usual one.
    """
    signals = context.signals
    theirs, own = (
        np.stack([signals.margins(model, records) for model in models], axis=1)
        for records in (candidates, context.own_records[:_POOLED_OVER])
    )
    usual, freedom = own.var(axis=1, ddof=1).mean(), len(models) - 1
    variance = (freedom * theirs.var(axis=1, ddof=1) + _PRIOR * usual) / (freedom + _PRIOR)
    spread = np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
    margins = signals.margins(context.view.final_model(), candidates)
    return np.asarray(norm.logpdf(margins, theirs.mean(axis=1), spread))


def rmia(context: AttackContext, candidates: Records, options: RmiaOptions) -> Floats:
    """The offline robust attack (Zarifzadeh et al., arXiv 2312.03262).

    A record's ratio is the target's probability of its label over what models give it on average.
    The score is the share of population records whose ratio is lower. Only shadows that did not
    train on a record are averaged, and `a` makes up for the missing ones that did.

    Departures: the paper's gamma is 1, probabilities are plain softmax, and there is no
    augmentation.
    """
    model, population = context.view.final_model(), context.own_records[: options.population]
    out, own = _shadow_margins(context, candidates, population)
    unit = unit_of_margins(context)

    def ratios(records: Records, references: Floats) -> Floats:
        usual = ((1 + options.a) * expit(references - unit).mean(axis=1) + 1 - options.a) / 2
        confidence: Floats = expit(context.signals.margins(model, records) - unit)
        return np.ma.compressed(confidence / np.maximum(usual, _LEAST_USUAL))

    others = np.sort(ratios(population, own))
    if not len(others):
        raise NotApplicableError(
            "Every shadow model trained on all of rmia's population.",
            "Raise membership.rmia.population.",
        )
    return np.asarray(np.searchsorted(others, ratios(candidates, out)) / len(others))


def _shadow_margins(
    context: AttackContext, candidates: Records, population: Records
) -> tuple[Floats, np.ma.MaskedArray]:
    """Records x shadows, for each. `population` must be the first of the attacker's records.

    Its margins are masked where the shadow trained on the record. None trained on a candidate.
    """
    records, rows = candidates + population, np.arange(len(population))
    margins, trained = [], []
    for shadow in context.shadows():
        margins.append(context.signals.margins(shadow.model, records))
        trained.append(np.isin(rows, shadow.members))
    of_candidates, of_population = np.split(np.stack(margins, axis=1), [len(candidates)])
    return of_candidates, np.ma.masked_array(of_population, np.stack(trained, axis=1))


def unit_of_margins(context: AttackContext) -> float:
    """Where labels are numbers, their unit shifts every margin by this much."""
    if not context.task.form.continuous:
        return 0
    usual = context.signals.margins(context.view.final_model(), context.own_records[:_FOR_THE_UNIT])
    return float(np.median(usual))
