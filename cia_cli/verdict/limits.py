"""The limits of `--fail-above`, and the figures that each is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Side
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import MAY_USE

_AT_A_RATE = {"tpr": "tpr", "chain": "chain_accuracy", "recall": "chain_recall"}
_FIGURES = {
    "auc": ("auc", None),
    "site-tpr": ("site", RATES[0]),
    "source": ("source", None),
    "property": ("property", None),
    **{name: (field, RATES[0]) for name, field in _AT_A_RATE.items()},
    **{f"{name}@{rate}": (field, rate) for name, field in _AT_A_RATE.items() for rate in RATES},
}
AT_EVERY_SITE = "site."


def is_on_quality(name: str) -> bool:
    """Whether a limit is on a metric. One on the leak names its adversary, or is the epsilon."""
    return name != "epsilon" and "." not in name.removeprefix(AT_EVERY_SITE)


def parse_limits(assignments: Sequence[str], fails: Side = "above") -> dict[str, float]:
    """Reads `server.tpr=0.05` strings. Of two limits on one figure, the stricter holds."""
    limits: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            value = float(text)
        except ValueError as error:
            example = "server.tpr=0.05" if fails == "above" else "accuracy=0.8"
            raise InputError(
                f"The limit '{assignment}' gives no number.", f"Write it as {example}."
            ) from error
        if fails == "above" and not is_on_quality(name):
            Limit.named(name, value)
        limits[name] = (min if fails == "above" else max)(value, limits.get(name, value))
    return limits


@dataclass(frozen=True)
class Limit:
    name: str
    adversary: str
    """Empty for the limit on epsilon."""
    field: str
    rate: float | None
    value: float

    @classmethod
    def named(cls, name: str, value: float) -> "Limit":
        if name == "epsilon":
            if not value >= 0:
                raise InputError(f"The limit epsilon={value:g} is below 0.", "Give the claim.")
            return cls(name, "", name, None, value)
        adversary, _, figure = name.partition(".")
        if adversary not in MAY_USE:
            raise unknown_name("adversary", adversary, MAY_USE)
        if figure == "epsilon":
            raise InputError(
                "The empirical epsilon is an estimate from below, so it cannot pass a gate.",
                f"Limit {adversary}.tpr or {adversary}.auc instead. The gate epsilon=E passes "
                "only if the training had that guarantee.",
            )
        if figure not in _FIGURES:
            raise unknown_name("figure", figure, _FIGURES)
        if not 0 <= value <= 1:
            raise InputError(
                f"The limit {name}={value:g} is not between 0 and 1.",
                "Give a share, such as 0.05 for 5%.",
            )
        return cls(name, adversary, *_FIGURES[figure], value)

    def figures(self, adversary: AdversaryResult) -> list[Figure]:
        """Those of all the adversary's attacks. The limit is on their upper ends."""
        if self.field == "source":
            return [each.accuracy for each in adversary.sources_tried]
        if self.field == "property":
            return [adversary.property_auc] if adversary.property_auc else []
        if self.field == "site":
            settable = adversary.strongest and adversary.strongest.rates[0].tpr
            return [site.tpr for site in adversary.sites if settable]
        if self.field == "auc":
            return [trial.auc for trial in adversary.tried]
        rates = (at for trial in adversary.tried for at in trial.rates)
        points = (at for at in rates if at.fpr_target == self.rate)
        return [figure for at in points if (figure := getattr(at, self.field))]

    def upper_end(self, adversary: AdversaryResult) -> float | None:
        return max((figure.high for figure in self.figures(adversary)), default=None)

    @property
    def chance(self) -> float:
        """The figure that a guess gets, or 0 where that depends on the run."""
        if self.field in ("auc", "property"):
            return 0.5
        return (self.rate or 0) if self.field in ("tpr", "site") else 0
