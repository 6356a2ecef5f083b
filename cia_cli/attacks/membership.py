"""`cia attack mia`: was a record among those that trained the model?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cia_cli.arrays import Floats
from cia_cli.attacks.framing import framing
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.target import Target
from cia_cli.documents.attacks import MembershipDocument, MembershipPoint, MembershipUnderWay
from cia_cli.evaluation.membership import ORACLE, Verdicts, membership_figures
from cia_cli.evaluation.prior import require_prior
from cia_cli.evaluation.thresholds import Threshold, require_rate
from cia_cli.hookspecs import MembershipAttack, ViewName
from cia_cli.progress import Listener, Partial, silent
from cia_cli.references import trusting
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
    trust: bool = False,
    progress: Listener = silent,
) -> MembershipDocument:
    """Runs a membership attack on a run. The arguments are the command's options."""
    stage = MembershipStage.named(method, fpr, prior)
    score_file = ScoreFile.at(scores)
    with trusting(trust):
        target = Target.open(run, data, settings, progress).facing(*stage.views)
        verdicts = stage.verdicts(target)
        if score_file:
            score_file.write(
                target, target.rows("evaluate"), verdicts[0].scores, verdicts[0].flagged
            )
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
    rates: tuple[float | None, ...]
    """None stands for the attack's own decision."""
    prior: float | None

    @classmethod
    def named(
        cls, method: str, fpr: float | Sequence[float], prior: float | None
    ) -> "MembershipStage":
        rates = checked_rates(fpr, prior)
        if method == ORACLE:
            return cls(None, rates or (None,), prior)
        spec = installed().find(MembershipAttack, method, also_known=(ORACLE,))
        return cls(spec, rates or (DEFAULT_FPR if spec.decision is None else None,), prior)

    @property
    def specs(self) -> list[MembershipAttack]:
        return [self.spec] if self.spec else []

    @property
    def views(self) -> list[ViewName]:
        return [spec.view for spec in self.specs]

    def verdicts(self, target: Target) -> list[Verdicts]:
        """The verdicts on the evaluated records, in content order, at each threshold."""
        for rate in filter(None, self.rates):
            require_rate(rate, len(target.truth.rows("calibrate")))
        if self.spec is None:
            member = target.truth.member[target.rows("evaluate")]
            return [Verdicts.of_oracle(member, rate) for rate in self.rates]
        target.listener(Partial(MembershipUnderWay(method=self.spec.name, fpr_targets=self.rates)))
        # Scored as one set, so that the attack cannot treat the calibration records differently.
        return self.judged(target, target.scores_by_row(self.spec, "evaluate", "calibrate"))

    def judged(self, target: Target, scores: Floats) -> list[Verdicts]:
        """The same, from scores that are indexed by the data set's rows."""
        assert self.spec is not None
        rows, calibration = target.rows("evaluate"), scores[target.rows("calibrate")]

        def threshold(rate: float | None, decision: float | None) -> Threshold:
            return Threshold.calibrated(calibration, rate) if rate else Threshold(decision or 0)

        thresholds = (threshold(rate, self.spec.decision) for rate in self.rates)
        member = target.truth.member[rows]
        return [Verdicts(self.spec.name, scores[rows], t, member, self.prior) for t in thresholds]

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
