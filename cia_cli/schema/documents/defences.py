"""How a run was defended."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cia_cli.base.settings import added
from cia_cli.schema.documents.base import Part
from cia_cli.schema.specs import ViewName


class Guarantee(Part):
    """Differential privacy for each record over the whole run, as `epsilon` and `delta`."""

    epsilon: float
    delta: float
    tpr_cap: float | None = None
    """The TPR at 1% FPR that no attack can pass. cia fills it in, and older runs lack it."""
    cap_rows: int = 1
    """The rows that the cap is for: the most of one person, or copies of one record."""


class DefenceUse(Part):
    name: str
    version: str
    summary: str
    options: dict[str, Any]
    view: ViewName
    """The widest view that it leaves an attacker."""
    guarantee: Guarantee | None
    """That of the least protected client."""
    adapted: dict[str, Any] = added({})
    """The settings that it changed for this run, each with the value that it replaced."""


class EpsilonBound(Part):
    """What is claimed, and what the canaries prove, if there are any.

    The true epsilon is at least `lower`, and may be far higher.
    """

    lower: float
    claimed: float | None
    claim: Literal["accounted", "declared"] | None
    delta: float
    confidence: float
    refuted: bool
    canaries: int
    from_records: float
    from_gradients: float | None
    """From a test of a simulated DP-SGD's single steps, composed over the training."""
    tpr_cap: float | None = None
    """If the claim holds, no attack has a higher TPR at 1% FPR. Null where nothing is claimed."""
    cap_rows: int = 1
    """The rows that the cap is for: the most of one person, or copies of one record."""


class ClientNumbers(Part):
    """What one `client` needs in order to train as it did in the simulation.

    `records` is how many it holds, `batch_size` how many make a batch, and `clip` the greatest
    length of what the noise hides.
    """

    client: str
    records: int
    noise_multiplier: float
    """The noise's standard deviation, over `clip`."""
    clip: float
    batch_size: int
    sample_rate: float | None
    """The chance that a record is in a batch. Null where the noise is added to whole updates."""
    steps: int
    """How often the noise is added over the whole training."""


class Handover(Part):
    """A `defence` as it was simulated, in the terms of the user's own `stack`.

    `clients` has each client's numbers, and `delta` goes with the epsilon.
    """

    defence: str
    stack: str
    clients: list[ClientNumbers]
    epsilon: float | None
    """What the lines give the least protected client. Null where no epsilon holds."""
    delta: float | None
    holds: str
    """Whole sentences that say whom the epsilon protects and against whom, or why there is none."""
    lines: str
    """Python."""


class Claim(NamedTuple):
    epsilon: float
    delta: float
    by: Literal["accounted", "declared"]


def claim_of(used: Sequence[DefenceUse], declared: Sequence[DefenceUse]) -> Claim | None:
    """The lowest epsilon among the defences that cia `used`, and those that the user `declared`."""
    claims = [Claim(g.epsilon, g.delta, "accounted") for use in used if (g := use.guarantee)]
    for options in (use.options for use in declared):
        if options.get("epsilon") and options.get("delta"):
            claims.append(Claim(options["epsilon"], options["delta"], "declared"))
    return min(claims, default=None)
