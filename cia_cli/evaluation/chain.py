"""Scores a chain against the truth. A flagged non-member has no owner, so it is always wrong."""

from collections.abc import Callable

from cia_cli.arrays import Flags, Ints
from cia_cli.data.truth import NOBODY
from cia_cli.documents.attacks import ChainFigures
from cia_cli.documents.base import Figure
from cia_cli.evaluation.intervals import share
from cia_cli.evaluation.membership import Verdicts
from cia_cli.evaluation.prior import product


def chain_figures(
    method: str, attribute: Callable[[Flags], Ints], verdicts: Verdicts, owner: Ints
) -> ChainFigures:
    """`attribute` names a client, or NOBODY, for each record, given which ones are flagged."""
    member = verdicts.member

    def measure(hits: Callable[[Flags, Flags], Flags]) -> Figure | None:
        def figure(flagged: Flags) -> Figure | None:
            guess = attribute(flagged)
            return share(hits(guess != NOBODY, member & (guess == owner)))

        return verdicts.threshold.measure(verdicts.scores, figure)

    accuracy = measure(lambda named, right: right[named])
    among_members = measure(lambda named, right: right[named & member])
    if verdicts.prior is not None:
        precision = verdicts.at_prior(measure(lambda named, right: member[named]))
        accuracy = product(precision, among_members) if precision and among_members else precision
    return ChainFigures(
        method=method,
        accuracy=accuracy,
        recall=measure(lambda named, right: right[member]),
        accuracy_without_non_members=among_members,
    )
