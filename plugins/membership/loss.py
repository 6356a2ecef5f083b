"""A model has a lower loss on the records that trained it (Yeom et al., arXiv 1709.01604).

Departure: the threshold comes from calibration non-members, not from the mean training loss.
"""

from cia_cli.plugin import AttackContext, Floats, Options, Records


def score(context: AttackContext, candidates: Records, options: Options) -> Floats:
    return -context.signals.losses(context.view.final_model(), candidates)
