"""Property inference: did the others' records have a property, and when?"""

from cia_cli.base.progress import Note, without_rounds
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.framing import framing
from cia_cli.evaluation.property_figures import PropertyJudge
from cia_cli.evaluation.seat import Seat
from cia_cli.evaluation.streaming import Report, listening
from cia_cli.federation.scenario import TARGET
from cia_cli.federation.train import train_watched
from cia_cli.runs.manifest import metrics_by_round
from cia_cli.schema.documents.participant import Control, PropertyDocument
from cia_cli.schema.profile import RecordsOptions
from cia_cli.schema.specs import PropertyAttack
from cia_cli.stats.intervals import auc


def property_document(
    target: Target, spec: PropertyAttack, control: bool = False, report: Report | None = None
) -> PropertyDocument:
    """A target that always has the property can be judged only against a control."""
    heard, judge = target.hear(spec, report), judge_of(target.seat)
    figures = judge.figures(spec.name, heard, metrics_by_round(target.run.markers))
    present = judge.present(heard.rounds)
    if present.any() and (control or present.all()):
        other = _control_of(target, spec, report)
        theirs = other.hear(spec, report)
        against = Control(
            run=str(other.run.folder),
            auc=auc(heard.scores()[present], theirs.scores()),
            mean_score=judge.mean_score(theirs.scores()),
            scores=judge_of(other.seat).timeline(theirs),
        )
        figures = figures.model_copy(update={"control": against, "auc": figures.auc or against.auc})
    frame = framing(target, [spec], judge.plan.holdings[judge.scenario.clients[TARGET]])
    frame["warnings"] += judge.warnings(figures)
    frame["member_share"] = frame["evaluated_member_share"] = float(present.mean())
    frame["counts"] = frame["counts"].model_copy(
        update={"members": figures.target.records, "non_members": 0, "calibration": 0}
    )
    return PropertyDocument(**frame, property=figures, test_accuracy=target.final.test_accuracy)


def judge_of(seat: Seat) -> PropertyJudge:
    assert seat.plan is not None
    return PropertyJudge(seat.plan())


_CONTROL = "control"


def _control_of(target: Target, spec: PropertyAttack, report: Report | None) -> Target:
    """It lies inside the run, so that deleting the run deletes it too."""
    folder = target.run.folder / _CONTROL
    never = target.profile.scenario.model_copy(update={"share": 0.0, "present": []})
    profile = target.profile.model_copy(update={"scenario": never, "records": RecordsOptions()})
    target.listener(Note("The control: the same training, with a target that lacks the property"))
    train_watched(
        profile, {}, folder, True, without_rounds(target.listener), listening([spec], report)
    )
    return Target.open(folder, None, None, target.listener, profile)
