"""What models that did not train on a record make of it. `lira` and `rmia` both start here."""

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Records

_FOR_THE_UNIT = 1000


def shadow_margins(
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
