"""The offline likelihood-ratio attack (Carlini et al., arXiv 2112.03570).

A record's logit margin is about normal among models that did not train on it. The score is the
target's margin as a z-score under that normal, so an easy record does not pass for a member.

With few shadows one variance serves all records. Departure: it is pooled over the attacker's own
records, so that no candidate's score depends on another. There is no augmentation.
"""

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Records

from . import LiraOptions
from .references import shadow_margins

_POOLED_OVER = 1000
_TINY = 1e-24


def score(context: AttackContext, candidates: Records, options: LiraOptions) -> Floats:
    out, own = shadow_margins(context, candidates, context.own_records[:_POOLED_OVER])
    if out.shape[1] >= options.pool_below:
        variance = out.var(axis=1, ddof=1)
    else:
        freedom = np.maximum(own.count(axis=1) - 1, 0).sum()
        variance = (own.anom(axis=1) ** 2).sum() / freedom if freedom else 1
    margins = context.signals.margins(context.view.final_model(), candidates)
    return np.asarray((margins - out.mean(axis=1)) / np.sqrt(np.maximum(variance, _TINY)))
