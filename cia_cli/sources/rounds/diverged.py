"""Leaves out the updates and rounds that hold NaN, one of which would spoil every score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from cia_cli.base.errors import InputError, listed
from cia_cli.core.stream import Round
from cia_cli.core.weights import Weights, is_finite
from cia_cli.models.layout import Layout
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import ON_ROUNDS, Caveat, Premise
from cia_cli.sources.rounds.updates import Checked

# Of an update's trained entries. With more numbers than this, it may still give records away.
_READABLE = 0.5


def without_diverged(run: Run, rounds: Sequence[Round], layout: Layout) -> Checked:
    """The rest of the rounds, a word on what is left out, and where that may hide a leak."""

    def scan() -> Weights:
        return {str(round.number): _scan(round, layout) for round in rounds}

    # It reads the whole run, so it is done once.
    scans = run.cache.get_or_compute(("finite", run.markers, layout.trained), scan)
    diverged: dict[tuple[int, str], float] = {}
    broken = []
    for round in rounds:
        start, result, *shares = scans[str(round.number)].tolist()
        broken += [round.number] if min(start, result) < 1 else []
        pairs = zip(round.updates, shares, strict=True)
        diverged |= {(round.number, u.client): share for u, share in pairs if share < 1}
    named = listed([f"{client} in round {number}" for number, client in diverged])
    if rounds[-1].number in broken:
        raise InputError(
            f"The global model holds NaN or infinity, first in round {broken[0]}"
            + (f", as do the updates of {named}." if diverged else "."),
            "Have the server leave out such updates, and record the training again.",
        )
    note = Caveat.of("diverged-updates", f"Updates with NaN or infinity are left out: {named}.")
    premises = []
    if any(share > _READABLE for share in diverged.values()):
        cause = "an update that is left out for its NaN holds mostly numbers"
        remedy = "A server can read those, so it may learn more than these figures say."
        premises.append(Premise.of("view", "failed", cause, remedy, adversaries=("server",)))
    if broken:
        cause = f"the global model holds NaN or infinity in round {listed(list(map(str, broken)))}"
        remedy = "What the clients sent there is not audited."
        premises.append(Premise.of("view", "failed", cause, remedy, adversaries=ON_ROUNDS))
    kept = [round for round in rounds if round.number not in broken]
    taken_part = Counter(client for round in kept for client in round.participants)
    taken_part.subtract(client for number, client in diverged if number not in broken)

    def cleaned(round: Round) -> Round:
        out = {client for number, client in diverged if number == round.number}
        # A client that never sent anything else stays named, or its members would go unaudited.
        present = tuple(c for c in round.participants if c not in out or not taken_part[c])
        updates = tuple(update for update in round.updates if update.client not in out)
        return replace(round, participants=present, updates=updates)

    return tuple(map(cleaned, kept)), [note] * bool(diverged), premises


def _scan(round: Round, layout: Layout) -> torch.Tensor:
    """For the start, the result and each update: 1 if it is sound, or else its share of numbers."""

    def share(weights: Weights) -> float:
        trained = [weights[name].isfinite() for name in layout.trained if name in weights]
        finite, total = sum(int(t.sum()) for t in trained), sum(t.numel() for t in trained)
        return 1.0 if finite == total and is_finite(weights) else finite / (total + 1)

    loaders = round.start, round.result, *(update.load for update in round.updates)
    return torch.tensor([share(load()) for load in loaders], dtype=torch.float64)
