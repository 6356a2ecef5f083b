"""`cia attack chain`: find the members, then name the client of each one found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.arrays import Flags, Floats, Ints
from cia_cli.attacks.context import ChainEvidence
from cia_cli.attacks.framing import framing
from cia_cli.attacks.membership import MembershipStage
from cia_cli.attacks.returned import checked, faulty
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.source import chosen_round, judge_sources
from cia_cli.attacks.target import Target
from cia_cli.data.truth import NOBODY
from cia_cli.documents.attacks import ChainDocument, ChainPoint, ChainUnderWay
from cia_cli.evaluation.chain import chain_figures
from cia_cli.evaluation.membership import Verdicts, membership_figures
from cia_cli.hookspecs import ChainAttack, SourceAttack
from cia_cli.profile import options_for
from cia_cli.progress import Listener, Partial, silent
from cia_cli.references import trusting
from cia_cli.registry import installed


def attack_chain(
    mia: str,
    sia: str = "loss",
    *,
    method: str = "sequential",
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    round: int | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ChainDocument:
    """Chains a membership attack and a source attack. The arguments are the command's options."""
    stage = MembershipStage.named(mia, fpr, prior)
    source, chain = installed().find(SourceAttack, sia), installed().find(ChainAttack, method)
    score_file = ScoreFile.at(scores)
    with trusting(trust):
        target = Target.open(run, data, settings, progress).facing(*stage.views, source.view)
        round = chosen_round(target, round)
        rows = target.rows("evaluate")

        verdicts = stage.verdicts(target)
        membership = stage.document(target, verdicts)
        progress(Partial(ChainUnderWay(membership=membership, source=source.name)))
        # Every record is scored, since source accuracy also counts the members that were missed.
        by_client = target.scores(source, rows, round)
        link = Link(target, chain, source, by_client, round)
        if score_file:
            named = link.attribute(verdicts[0].scores, verdicts[0].flagged)
            guess = np.where(named == NOBODY, by_client.argmax(axis=1), named)
            score_file.write(target, rows, verdicts[0].scores, named != NOBODY, guess)
        return link.document(stage, verdicts)


@dataclass(frozen=True, eq=False)
class Link:
    """A source attack's scores on the evaluated records, ready to follow any membership attack."""

    target: Target
    chain: ChainAttack
    source: SourceAttack
    by_client: Floats
    round: int

    def attribute(self, scores: Floats, flagged: Flags) -> Ints:
        evidence = ChainEvidence(flagged, scores, self.by_client)
        returned = self.chain.load()(evidence, options_for(self.chain, self.target.profile))
        guess = checked(self.chain, returned, flagged.shape)
        if not np.isin(guess, range(NOBODY, self.by_client.shape[1])).all():
            raise faulty(self.chain, "a client that does not exist")
        return guess.astype(np.int64)

    def document(self, stage: MembershipStage, verdicts: list[Verdicts]) -> ChainDocument:
        target, rows = self.target, self.target.rows("evaluate")
        attribute, owner = partial(self.attribute, verdicts[0].scores), target.truth.owner[rows]
        points = [
            ChainPoint(
                fpr_target=each.threshold.fpr_target,
                mia=membership_figures(each),
                chain=chain_figures(self.chain.name, attribute, each, owner),
            )
            for each in verdicts
        ]
        specs = [*stage.specs, self.source, self.chain]
        return ChainDocument(
            **framing(target, specs, rows, points[0].fpr_target, stage.prior),
            mia=points[0].mia,
            sia=judge_sources(target, self.source, self.by_client, rows, self.round),
            chain=points[0].chain,
            points=points,
        )
