"""Dear functions of their arguments alone, which many tests call with the same arguments.

Each distinct call is still made, once in a process.
"""

from functools import cache

from opacus.accountants.analysis import rdp

from cia_cli.base.hashing import digest
from cia_cli.checks import blind
from cia_cli.reports import plots


def remember_results(patch):
    def remember(module, name, key):
        function, results = getattr(module, name), {}

        def remembered(*arguments):
            if (known := key(*arguments)) not in results:
                results[known] = function(*arguments)
            return results[known]

        patch.setattr(module, name, remembered)

    remember(blind, "cross_validated_auc", digest)
    remember(plots, "roc_curves", _curves)
    remember(plots, "leak_by_round", _rounds)
    patch.setattr(rdp, "_compute_rdp", cache(rdp._compute_rdp))


def _curves(adversary, order):
    return adversary.model_dump_json(
        include={"counts", "tried", "strongest", "participants"}
    ), *order


def _rounds(adversaries):
    return tuple(each.model_dump_json(include={"name", "breakdown"}) for each in adversaries)
