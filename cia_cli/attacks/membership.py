"""`cia attack mia`: was a record among those that trained the model?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cia_cli.attacks.framing import framing
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.target import Target
from cia_cli.documents.attacks import MembershipDocument, MembershipPoint, MembershipUnderWay
from cia_cli.evaluation.membership import ORACLE, Verdicts, membership_figures
from cia_cli.evaluation.prior import require_prior
from cia_cli.evaluation.thresholds import Threshold, require_rate
from cia_cli.hookspecs import MembershipAttack
from cia_cli.progress import Listener, Partial, silent
from cia_cli.registry import installed

DEFAULT_FPR = 0.1


def attack_mia(
    method: str,
    *,
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Listener = silent,
) -> MembershipDocument:
    """Runs a membership attack on a run. The arguments are the command's options."""
    stage = MembershipStage.named(method, fpr, prior)
    score_file = ScoreFile.at(scores)
    target = Target.open(run, data, settings, progress)
    verdicts = stage.verdicts(target)
    if score_file:
        score_file.write(target, target.rows("evaluate"), verdicts[0].scores, verdicts[0].flagged)
    return stage.document(target, verdicts)


def checked_rates(fpr: float | Sequence[float], prior: float | None) -> tuple[float, ...]:
    """The rates asked for, after the checks on them and the prior that need no run."""
    rates = (fpr,) if isinstance(fpr, float | int) else tuple(fpr)
    for rate in rates:
        require_rate(rate)
    require_prior(prior)
    return rates


@dataclass(frozen=True)
class MembershipStage:
    spec: MembershipAttack | None
    """None for the oracle."""
    rates: tuple[float, ...]
    prior: float | None

    @classmethod
    def named(
        cls, method: str, fpr: float | Sequence[float], prior: float | None
    ) -> "MembershipStage":
        rates = checked_rates(fpr, prior)
        if method == ORACLE:
            return cls(None, rates, prior)
        spec = installed().find(MembershipAttack, method, also_known=(ORACLE,))
        return cls(spec, rates if rates or spec.decision is not None else (DEFAULT_FPR,), prior)

    @property
    def specs(self) -> list[MembershipAttack]:
        return [self.spec] if self.spec else []

    def verdicts(self, target: Target) -> list[Verdicts]:
        """The verdicts on the evaluated records, in content order, at each threshold."""
        member = target.truth.member[target.rows("evaluate")]
        for rate in self.rates:
            require_rate(rate, len(target.truth.rows("calibrate")))
        targets: list[float | None] = [*self.rates] or [None]
        if self.spec is None:
            return [Verdicts.of_oracle(member, rate) for rate in targets]
        target.listener(Partial(MembershipUnderWay(method=self.spec.name, fpr_targets=targets)))
        # Scored as one set, so that the attack cannot treat the calibration records differently.
        rows = target.rows("evaluate", "calibrate")
        scores = target.scores(self.spec, rows)
        calibrates = target.truth.role[rows] == "calibrate"
        thresholds = [Threshold.calibrated(scores[calibrates], rate) for rate in self.rates]
        if not thresholds and self.spec.decision is not None:
            thresholds = [Threshold(self.spec.decision)]
        return [
            Verdicts(self.spec.name, scores[~calibrates], threshold, member, self.prior)
            for threshold in thresholds
        ]

    def document(self, target: Target, verdicts: list[Verdicts]) -> MembershipDocument:
        points = [
            MembershipPoint(fpr_target=each.threshold.fpr_target, mia=membership_figures(each))
            for each in verdicts
        ]
        return MembershipDocument(
            **framing(
                target, self.specs, target.rows("evaluate"), points[0].fpr_target, self.prior
            ),
            mia=points[0].mia,
            points=points,
        )
