"""`--fail-above`: limits on the upper ends of intervals. Missing evidence passes none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Findings, Judgement, Skipped
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import MAY_USE

_AT_A_RATE = {"tpr": "tpr", "chain": "chain_accuracy", "recall": "chain_recall"}
_READS_EVERY_LAYER = {
    "participant": "trajectory-participant",
    "aggregate": "trajectory-aggregate",
    "server": "trajectory",
}
_FIGURES = {
    "auc": ("auc", None),
    "source": ("source", None),
    "property": ("property", None),
    **{name: (field, RATES[0]) for name, field in _AT_A_RATE.items()},
    **{f"{name}@{rate}": (field, rate) for name, field in _AT_A_RATE.items() for rate in RATES},
}


def parse_limits(assignments: Sequence[str]) -> dict[str, float]:
    """Reads `server.tpr=0.05` strings. Of two limits on one figure, the stricter holds."""
    limits: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            Limit.named(name, value := float(text))
        except ValueError as error:
            raise InputError(
                f"--fail-above '{assignment}' gives no number.",
                "Write it as --fail-above server.tpr=0.05.",
            ) from error
        limits[name] = min(value, limits.get(name, value))
    return limits


@dataclass(frozen=True)
class Limit:
    name: str
    adversary: str
    field: str
    rate: float | None
    value: float

    @classmethod
    def all_of(cls, limits: Mapping[str, float]) -> list["Limit"]:
        return [cls.named(name, value) for name, value in limits.items()]

    @classmethod
    def named(cls, name: str, value: float) -> "Limit":
        adversary, _, figure = name.partition(".")
        if adversary not in MAY_USE:
            raise unknown_name("adversary", adversary, MAY_USE)
        if figure == "epsilon":
            raise InputError(
                "The empirical epsilon is an estimate from below, so it cannot pass a gate.",
                f"Limit {adversary}.tpr or {adversary}.auc instead.",
            )
        if figure not in _FIGURES:
            raise unknown_name("figure", figure, _FIGURES)
        if not 0 <= value <= 1:
            raise InputError(
                f"The limit {name}={value:g} is not between 0 and 1.",
                "Give a share, such as 0.05 for 5%.",
            )
        return cls(name, adversary, *_FIGURES[figure], value)

    def judge(self, findings: Findings) -> Judgement:
        adversary = next(each for each in findings.adversaries if each.name == self.adversary)
        upper_end = max((figure.high for figure in self._figures(adversary)), default=None)
        asked = Judgement(figure=self.name, limit=self.value, upper_end=upper_end, outcome="within")
        if upper_end is not None and upper_end > self.value:
            return asked.model_copy(update={"outcome": "above"})
        skipped = [each for each in findings.skipped if self._bears_on(each, adversary)]
        if upper_end is None:
            reason: str | None = self._why_missing(adversary)
        elif any(each.failed for each in skipped):
            reason = "an attack failed, and might have found more"
        else:
            reason = self._why_too_low(findings, adversary)
        if reason:
            return asked.model_copy(update={"outcome": "not judged", "reason": reason})
        names = ", ".join(sorted({each.name for each in skipped}))
        return asked.model_copy(update={"reason": f"without {names}" if names else None})

    def _bears_on(self, skipped: Skipped, adversary: AdversaryResult) -> bool:
        alike = (skipped.kind == "property") == (self.field == "property")
        return skipped.view is None or (alike and skipped.view in MAY_USE[adversary.name])

    def _why_too_low(self, findings: Findings, adversary: AdversaryResult) -> str | None:
        if findings.unfit_to_judge:
            return findings.unfit_to_judge
        if findings.blind and findings.blind.sets_differ:
            return "the members and the non-members differ in source"
        if adversary.name == "server" and not findings.all_updates_stored:
            return "the run does not store all updates (storage.keep_updates)"
        if self.field == "property":
            return None
        if adversary.name != "model" and not findings.all_rounds_stored:
            return "the run does not store all rounds"
        tried = adversary.sources_tried if self.field == "source" else adversary.tried
        reader = _READS_EVERY_LAYER.get(adversary.name)
        unread = reader and all(each.method != reader for each in tried)
        if reader and findings.augmented and not any(d.guarantee for d in findings.defences):
            return "the attacks on updates try only a few of the views that augmentation makes"
        if unread and findings.has_batch_norm:
            return f"only {reader} is adapted to BatchNorm, and it was not run"
        if self.field == "source":
            return None
        if unread and adversary.name != "participant" and findings.embeddings:
            return "the embedding was read only as a participant would read it"
        if all(trial.view != adversary.name for trial in adversary.tried):
            return f"no membership attack with the view '{adversary.name}' was run"
        # Copies score as members do, and use up the false positives that the rate allows.
        if findings.copied_share >= (self.rate or RATES[0]) / 2:
            return "too many test records are copies of members"
        return None

    def _figures(self, adversary: AdversaryResult) -> list[Figure]:
        if self.field == "source":
            return [each.accuracy for each in adversary.sources_tried]
        if self.field == "property":
            return [adversary.property_auc] if adversary.property_auc else []
        if self.field == "auc":
            return [trial.auc for trial in adversary.tried]
        points = (
            at for trial in adversary.tried for at in trial.rates if at.fpr_target == self.rate
        )
        return [figure for at in points if (figure := getattr(at, self.field))]

    def _why_missing(self, adversary: AdversaryResult) -> str:
        if self.field == "property":
            return "no property attack was run with that view"
        if adversary.strongest is None:
            return f"not tested: {adversary.reason}"
        for at in adversary.strongest.rates:
            if at.fpr_target == self.rate and at.tpr is None:
                return f"that rate needs {at.calibration_needed:,} calibration non-members"
        return (
            "nothing was flagged" if adversary.sources_tried else "source inference is not tested"
        )
