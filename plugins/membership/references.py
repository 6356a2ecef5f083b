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
    """
    model = context.view.final_model()
    if min(len(context.insiders()), len(context.references())) > 1:
        return _online_lira(context, candidates)
    out, own = _shadow_margins(context, candidates, context.own_records[:_POOLED_OVER])
    if out.shape[1] >= options.pool_below:
        variance = out.var(axis=1, ddof=1)
    else:
        freedom = np.maximum(own.count(axis=1) - 1, 0).sum()
        variance = (own.anom(axis=1) ** 2).sum() / freedom if freedom else 1
    margins = context.signals.margins(model, candidates)
    return np.asarray((margins - out.mean(axis=1)) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE)))


def _online_lira(context: AttackContext, candidates: Records) -> Floats:
    """With models that did train on each record too: the log of the ratio of the likelihoods.

    Departures: margins go through arcsinh, since those of trees have long tails. A record's
    variance is drawn towards the usual one. The offline z-score is added, which helps where the
    two normals lie too near for a few models to place them.
    """
    unit, own = unit_of_margins(context), context.own_records[:_POOLED_OVER]

    def margins(models: list[Any], records: Records) -> Floats:
        return np.arcsinh(np.stack([context.signals.margins(m, records) for m in models]) - unit)

    def normal(models: list[Any]) -> tuple[Floats, Floats]:
        theirs, freedom = margins(models, candidates), len(models) - 1
        usual = margins(models, own).var(axis=0, ddof=1).mean()
        variance = (freedom * theirs.var(axis=0, ddof=1) + _PRIOR * usual) / (freedom + _PRIOR)
        return theirs.mean(axis=0), np.sqrt(np.maximum(variance, _LEAST_VARIANCE))

    (seen,) = margins([context.view.final_model()], candidates)
    inside, (mean, spread) = normal(context.insiders()), normal(context.references())
    ratio = norm.logpdf(seen, *inside) - norm.logpdf(seen, mean, spread)
    return np.asarray(ratio + (seen - mean) / spread)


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
