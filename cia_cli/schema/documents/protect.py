"""The document of `cia protect`. It never holds the seed."""

from typing import Any, Literal

from pydantic import Field

from cia_cli.schema.documents.audit import Judgement
from cia_cli.schema.documents.base import Document, Figure, Part
from cia_cli.schema.documents.defences import Guarantee, Handover
from cia_cli.schema.documents.premises import Caveat

# Each is one more chance of passing by luck on the same records.
MOST_CONFIRMATIONS = 3


class Measured(Part):
    """One training, with its quality and its leak."""

    defence: str | None
    settings: dict[str, Any]
    """The defence's options and the recipe, by dotted key, as --set takes them."""
    metrics: dict[str, Figure | None] = Field(default_factory=dict)
    leakage: dict[str, Figure | None] = Field(default_factory=dict)
    """By each limit's name: the figure of the attack that reaches highest."""
    guarantee: Guarantee | None = None


class SearchTrial(Measured):
    """Its figures are on the search's own records, and by the quick attacks alone."""

    number: int
    state: Literal["proved", "within", "above", "outdone", "failed"]
    """`proved`: its guarantee meets the limits, so it needed no attack. `within`: a confirmation
    would likely pass. `outdone`: its quality is too low for it to be chosen, so it was not
    attacked. `failed`: it diverged, or an attack failed."""
    reason: str | None = None
    """Why it failed."""
    excess: float | None = None
    """How far it lies beyond what a confirmation would pass. It is within at 0 or less."""
    point: dict[str, float] = Field(default_factory=dict)
    """Its place in the space that is searched."""

    @property
    def strength(self) -> float:
        """The defence's, which is the first of the settings."""
        return float(next(iter(self.settings.values())))


class Confirmation(Measured):
    """A full audit of a fresh training, on records that no trial was judged on."""

    run: str
    report: str
    gate: list[Judgement]
    vouched: list[str]
    caveats: list[Caveat]
    rests_on: Literal["guarantee", "attacks"]
    """`guarantee`: its epsilon keeps every attack within the limits, known or not."""
    handovers: list[Handover]
    """The same defence for the user's own stack."""

    @property
    def passed(self) -> bool:
        return all(each.outcome == "within" for each in self.gate)


class ProtectDocument(Document):
    run: str
    folder: str
    limits: dict[str, float]
    metric: str
    """The one that the search makes as good as it can."""
    request: str
    """A digest of what is searched for, by which a later command knows the search as its own."""
    trials_planned: int
    undefended: SearchTrial | None = None
    """The run's own recipe, measured as a trial is."""
    trials: list[SearchTrial] = Field(default_factory=list)
    confirmations: list[Confirmation] = Field(default_factory=list)
    """All that were made, with those that did not pass."""
    chosen: Confirmation | None = None
    """Null if nothing was confirmed within the limits."""
    nearest: Confirmation | SearchTrial | None = None
    """If nothing is chosen: the training that came nearest to the limits."""
    profile: str | None = None
    """The TOML file that trains the choice again."""
    own_stack: str | None = None
    """The Python file with the numbers and the lines of the choice's `handovers`."""
    report: str | None = None
    plot: str | None = None
    warnings: list[str] = Field(default_factory=list)

    @property
    def every_trial(self) -> list[SearchTrial]:
        """With the undefended one first."""
        return [*filter(None, [self.undefended]), *self.trials]

    @property
    def tries_left(self) -> int:
        return MOST_CONFIRMATIONS - sum(not each.passed for each in self.confirmations)
