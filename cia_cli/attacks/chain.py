"""`cia attack chain`: find the members, then name the client of each one found."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.arrays import Flags, Ints
from cia_cli.attacks.context import ChainEvidence
from cia_cli.attacks.framing import framing
from cia_cli.attacks.membership import MembershipStage
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.source import chosen_round, infer_sources
from cia_cli.attacks.target import Target, checked, faulty
from cia_cli.data.truth import NOBODY
from cia_cli.documents.attacks import ChainDocument, ChainPoint, ChainUnderWay
from cia_cli.evaluation.chain import chain_figures
from cia_cli.hookspecs import ChainAttack, SourceAttack
from cia_cli.profile import options_for
from cia_cli.progress import Listener, Partial, silent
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
    progress: Listener = silent,
) -> ChainDocument:
    """Chains a membership attack and a source attack. The arguments are the command's options."""
    stage = MembershipStage.named(mia, fpr, prior)
    source, chain = installed().find(SourceAttack, sia), installed().find(ChainAttack, method)
    score_file = ScoreFile.at(scores)
    target = Target.open(run, data, settings, progress)
    round = chosen_round(target, round)
    rows = target.rows("evaluate")

    verdicts = stage.verdicts(target)
    membership = stage.document(target, verdicts)
    progress(Partial(ChainUnderWay(membership=membership, source=source.name)))
    # Every record is scored, since source accuracy is also given for the members that were missed.
    by_client, sources = infer_sources(target, source, rows, round)

    def attribute(flagged: Flags) -> Ints:
        evidence = ChainEvidence(flagged, verdicts[0].scores, by_client)
        guess = checked(
            chain, chain.load()(evidence, options_for(chain, target.profile)), rows.shape
        )
        if not np.isin(guess, range(NOBODY, by_client.shape[1])).all():
            raise faulty(chain, "a client that does not exist")
        return guess.astype(np.int64)

    owner = target.truth.owner[rows]
    points = [
        ChainPoint(**dict(point), chain=chain_figures(chain.name, attribute, each, owner))
        for point, each in zip(membership.points, verdicts, strict=True)
    ]
    if score_file:
        named = attribute(verdicts[0].flagged)
        guess = np.where(named == NOBODY, by_client.argmax(axis=1), named)
        score_file.write(target, rows, verdicts[0].scores, named != NOBODY, guess)
    return ChainDocument(
        **framing(target, [*stage.specs, source, chain], rows, membership.fpr_target, prior),
        mia=membership.mia,
        sia=sources,
        chain=points[0].chain,
        points=points,
    )
