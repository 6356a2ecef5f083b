"""Scores a chain against the truth. A flagged non-member has no owner, so it is always wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.core.truth import NOBODY
from cia_cli.kinds.base import common_fields
from cia_cli.kinds.membership import Verdicts, membership_figures
from cia_cli.kinds.source import judge_sources
from cia_cli.schema.documents.attacks import ChainDocument, ChainFigures, ChainPoint
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import ChainAttack, SourceAttack, Spec
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.prior import product
from cia_cli.threat.context import ChainEvidence
from cia_cli.threat.runner import checked, faulty


def chain_figures(
    method: str, attribute: Callable[[Flags], Ints], verdicts: Verdicts, owner: Ints
) -> ChainFigures:
    """`attribute` names a client, or NOBODY, for each record, given which ones are flagged."""
    member = verdicts.member

    def measure(pick: Callable[[Flags, Flags], tuple[Flags, Flags]]) -> Figure | None:
        """`pick` gives the hits, and the records among which they are counted."""

        def figure(flagged: Flags) -> Figure | None:
            guess = attribute(flagged)
            return verdicts.share(*pick(guess != NOBODY, member & (guess == owner)))

        return verdicts.threshold.measure(verdicts.scores, figure)

    accuracy = measure(lambda named, right: (right, named))
    among_members = measure(lambda named, right: (right, named & member))
    if verdicts.prior is not None:
        precision = verdicts.at_prior(measure(lambda named, right: (member, named)))
        accuracy = product(precision, among_members) if precision and among_members else precision
    return ChainFigures(
        method=method,
        accuracy=accuracy,
        recall=measure(lambda named, right: (right, member)),
        accuracy_without_non_members=among_members,
    )


@dataclass(frozen=True, eq=False)
class Chain:
    """A source attack's scores on the evaluated records, ready to follow any membership attack."""

    case: RunCase
    chain: ChainAttack
    source: SourceAttack
    by_client: Floats
    round: int

    def attribute(self, scores: Floats, flagged: Flags) -> Ints:
        returned = self.case.call(self.chain, ChainEvidence(flagged, scores, self.by_client))
        guess = checked(self.chain, returned, flagged.shape)
        if not np.isin(guess, range(NOBODY, self.by_client.shape[1])).all():
            raise faulty(self.chain, "a client that does not exist")
        return guess.astype(np.int64)

    def document(
        self, specs: Sequence[Spec], verdicts: list[Verdicts], prior: float | None = None
    ) -> ChainDocument:
        case, rows = self.case, self.case.rows("evaluate")
        attribute, owner = partial(self.attribute, verdicts[0].scores), case.truth.owner[rows]
        points = [
            ChainPoint(
                fpr_target=each.threshold.fpr_target,
                mia=membership_figures(each),
                chain=chain_figures(self.chain.name, attribute, each, owner),
            )
            for each in verdicts
        ]
        specs = [*specs, self.source, self.chain]
        return ChainDocument(
            **common_fields(case, specs, rows, points[0].fpr_target, prior),
            mia=points[0].mia,
            sia=judge_sources(case, self.source, self.by_client, rows, self.round),
            chain=points[0].chain,
            points=points,
        )
