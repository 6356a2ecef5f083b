"""Are the clients' changes large enough to survive in 16 bits? Small ones round to nothing."""

from collections.abc import Sequence

import torch

from cia_cli.core.stream import Loader, Round, effective
from cia_cli.core.weights import half_type
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise

# The usual change, in steps from one 16-bit number to the next, below which the attacks lose power.
_FEWEST_STEPS = 3
ROUNDED_AWAY = Premise(
    name="view",
    status="failed",
    cause="the weights are rounded to 16 bits, which hides much of each change",
    remedy="If anyone sees them more exactly, record them in float32, or record the differences.",
    adversaries=ON_ROUNDS,
)


def is_rounded_away(stored: Sequence[Round], rounds: Sequence[Round], layout: Layout) -> bool:
    """In the middle round. `stored` has the tensors as recorded, and `rounds` as they are read."""
    candidates = [round for round in rounds if round.updates] or effective(rounds)
    round = candidates[len(candidates) // 2]
    as_stored = next(each for each in stored if each.number == round.number)
    client = round.updates[0].client if round.updates else None
    recorded, read = _local_model(as_stored, client), _local_model(round, client)
    if not (recorded and read):
        return False
    matrices = [each for each in recorded().values() if each.ndim > 1]
    if not (half := next(filter(None, (half_type(t) for t in matrices if t.any())), None)):
        return False
    start, end, steps, changes = round.start(), read(), 0.0, 0.0
    for name in layout.trained:
        change = (end[name] - start[name]).double()
        step = torch.finfo(half).eps * start[name].double().abs().log2().floor().exp2()
        # Entries that stay as they were may be a defence's doing.
        steps += float(step[change != 0].square().sum())
        changes += float(change.square().sum())
    return changes < _FEWEST_STEPS**2 * steps


def _local_model(round: Round, client: str | None) -> Loader | None:
    if client is None:
        return round.result
    return next((u.load for u in round.updates if (u.client, u.kind) == (client, "weights")), None)
