"""Property inference: did the others' records have a property, and when?"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from cia_cli.base.errors import NotApplicableError
from cia_cli.base.hashing import derive_seed
from cia_cli.base.progress import Note, without_rounds
from cia_cli.core.cache import Tensors
from cia_cli.core.records import Records
from cia_cli.federation.scenario import ATTACKER
from cia_cli.federation.train import train_watched
from cia_cli.kinds.base import BUILT_IN, common_fields
from cia_cli.kinds.property_figures import PropertyJudge
from cia_cli.kinds.streaming import Conclusions, Report, StreamingKind, while_training
from cia_cli.runs.manifest import metrics_by_round
from cia_cli.runs.outputs import CONTROL
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.schema.documents.participant import Control, PropertyDocument
from cia_cli.schema.profile import RecordsOptions
from cia_cli.schema.specs import PropertyAttack, Spec
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc
from cia_cli.threat.observers import ObserverContext, PropertyContext
from cia_cli.threat.runner import checked

_LONGEST_WARM_UP = 100


class Property(StreamingKind[PropertyAttack]):
    spec = PropertyAttack

    def require(self, case: TrainingCase, spec: PropertyAttack) -> None:
        scenario = case.plan().scenario if case.plan and case.profile.data.property else None
        if scenario is None:
            raise NotApplicableError(
                "The run was not trained with a property.",
                "Train one with `cia attack property --property COLUMN`, without --run.",
            )
        if case.participant != scenario.clients[ATTACKER]:
            raise NotApplicableError(
                f"Client {case.participant} holds no records with the property to learn from.",
                "Leave out attack.participant.",
            )
        first, last = self.warm_up(case) + 1, case.stored[-1]
        if first > last:
            raise NotApplicableError(
                f"The warm-up takes all {last:,} rounds.", "Lower attack.warm_up."
            )
        stretches = case.profile.scenario.present
        if stretches and not any(a <= last and b >= first for a, b in stretches):
            raise NotApplicableError(
                f"The property is in none of the rounds that are scored, {first} to {last}.",
                "Change --present, --rounds or attack.warm_up.",
            )

    def warm_up(self, case: TrainingCase) -> int:
        """Gradients are noise at first."""
        given = case.profile.attack.warm_up
        return min(_LONGEST_WARM_UP, case.stored[-1] // 5) if given is None else given

    def arguments(self, case: TrainingCase, context: ObserverContext) -> tuple[object, ...]:
        judge, client = PropertyJudge.of(case), case.participant
        plan, seed = judge.plan, case.profile.attack.seed
        empty = replace(plan.federation(), records=_nobodys, schedule=(), attackers={})
        empty = replace(empty, seed=derive_seed(seed, "rehearsal"))
        own, pool = plan.dataset.records[plan.holdings[client]], judge.scenario.pools[ATTACKER]
        means = {"own_data": own, "_pool": pool, "_size": judge.scenario.size, "_client": client}
        return (PropertyContext(**vars(context), **cast(Any, means), _federation=empty),)

    def kept(self, case: TrainingCase, spec: Spec, conclusion: Any, rounds: int) -> Tensors:
        kept = {"scores": checked(spec, getattr(conclusion, "scores", ()), (rounds,))}
        if conclusion.word_weights is not None:
            kept["words"] = np.asarray(conclusion.word_weights, dtype=float)
        return {name: torch.tensor(values) for name, values in kept.items()}

    def call(self, case: RunCase, spec: PropertyAttack) -> Conclusions:
        return self.conclusions(case, spec)

    def judge(self, case: RunCase, spec: PropertyAttack, answer: Any) -> list[AnyAttack]:
        return [property_document(case, spec)]


PROPERTY = BUILT_IN["property"] = Property()


def property_document(
    case: RunCase, spec: PropertyAttack, control: bool = False, report: Report | None = None
) -> PropertyDocument:
    """A target that always has the property can be judged only against a control."""
    concluded, judge = PROPERTY.conclusions(case, spec, report), PropertyJudge.of(case)
    figures = judge.figures(spec.name, concluded, metrics_by_round(case.run.markers))
    present = judge.present(concluded.rounds)
    if present.any() and (control or present.all()):
        other = _control_of(case, spec, report)
        theirs = PROPERTY.conclusions(other, spec, report)
        against = Control(
            run=str(other.run.folder),
            auc=auc(concluded.scores()[present], theirs.scores()),
            mean_score=judge.mean_score(theirs.scores()),
            scores=PropertyJudge.of(other).timeline(theirs),
        )
        figures = figures.model_copy(update={"control": against, "auc": figures.auc or against.auc})
    rows, held = judge.plan.holdings[figures.target.client], figures.target.records
    fields = common_fields(case, [spec], rows, members=held, non_members=0, calibration=0)
    fields["warnings"] += judge.warnings(figures)
    fields["member_share"] = fields["evaluated_member_share"] = float(present.mean())
    return PropertyDocument(**fields, property=figures, test_accuracy=case.final.test_accuracy)


def _control_of(case: RunCase, spec: PropertyAttack, report: Report | None) -> RunCase:
    """It lies with the run's results: as a rule in the run, so that the two are deleted at once."""
    folder = case.run.output / CONTROL
    never = case.profile.scenario.model_copy(update={"share": 0.0, "present": []})
    profile = case.profile.model_copy(update={"scenario": never, "records": RecordsOptions()})
    case.listener(Note("The control: the same training, with a target that lacks the property"))
    watch = while_training([spec], report)
    train_watched(profile, {}, folder, True, without_rounds(case.listener), watch)
    return open_case(folder, None, None, case.listener, profile)


def _nobodys(number: int, client: str) -> Records:
    raise AssertionError("A rehearsal is given its records.")
