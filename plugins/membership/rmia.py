"""The offline robust attack (Zarifzadeh et al., arXiv 2312.03262).

A record's ratio is the target's probability of its label over what models give it on average.
The score is the share of population records whose ratio is lower. Only shadows that did not train
on a record are averaged, and `a` makes up for the missing ones that did.

Departures: the paper's gamma is 1, probabilities are plain softmax, and there is no augmentation.
"""

import numpy as np
from scipy.special import expit

from cia_cli.plugin import AttackContext, Floats, NotApplicableError, Records

from . import RmiaOptions
from .references import shadow_margins, unit_of_margins

_TINY = 1e-300


def score(context: AttackContext, candidates: Records, options: RmiaOptions) -> Floats:
    model, population = context.view.final_model(), context.own_records[: options.population]
    out, own = shadow_margins(context, candidates, population)
    unit = unit_of_margins(context)

    def ratios(records: Records, references: Floats) -> Floats:
        usual = ((1 + options.a) * expit(references - unit).mean(axis=1) + 1 - options.a) / 2
        confidence: Floats = expit(context.signals.margins(model, records) - unit)
        return np.ma.compressed(confidence / np.maximum(usual, _TINY))

    others = np.sort(ratios(population, own))
    if not len(others):
        raise NotApplicableError(
            "Every shadow model trained on all of rmia's population.",
            "Raise membership.rmia.population.",
        )
    return np.asarray(np.searchsorted(others, ratios(candidates, out)) / len(others))
