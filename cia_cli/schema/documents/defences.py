"""How a run was defended."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cia_cli.schema.documents.base import Part
from cia_cli.schema.specs import ViewName


class Guarantee(Part):
    """Differential privacy for each record over the whole run, as `epsilon` and `delta`."""

    epsilon: float
    delta: float


class DefenceUse(Part):
    name: str
    version: str
    summary: str
    options: dict[str, Any]
    view: ViewName
    """The widest view that it leaves an attacker."""
    guarantee: Guarantee | None
    """That of the least protected client."""


class EpsilonBound(Part):
    """What the canaries prove. The true epsilon is at least `lower`, and may be far higher."""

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
