"""`cia attack property`: did the others' records have a property, and when?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.attacks.framing import framing
from cia_cli.attacks.target import Target
from cia_cli.display.property_plots import layer_maps, score_over_time
from cia_cli.documents.eavesdropping import Control, PropertyDocument, PropertyUnderWay
from cia_cli.eavesdropping.eavesdropper import Heard, Report, listening
from cia_cli.eavesdropping.layers import map_layers
from cia_cli.eavesdropping.seat import Seat
from cia_cli.eavesdropping.staging import staged, without_rounds
from cia_cli.errors import InputError
from cia_cli.evaluation.intervals import auc
from cia_cli.evaluation.property import PropertyJudge
from cia_cli.federation.scenario import TARGET
from cia_cli.federation.train import train_watched
from cia_cli.files import write_atomically
from cia_cli.hookspecs import PropertyAttack
from cia_cli.profile import RecordsOptions
from cia_cli.progress import Listener, Note, Partial, silent
from cia_cli.references import trusting
from cia_cli.registry import installed
from cia_cli.runs.manifest import Metrics, metrics_by_round

_CONTROL = "control"


def attack_property(
    method: str = "property-classifier",
    *,
    run: str | Path | None = None,
    profile: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    control: bool = False,
    tsne: bool = False,
    trust: bool = False,
    progress: Listener = silent,
) -> PropertyDocument:
    """Attacks `run`, or one that it trains as `train` does, by default on digits.

    The setting data.property names the property. `control` trains once more with a target that
    never has it, and `tsne` draws each layer's features. The plots go into the run's folder.
    """
    spec, settings = installed().find(PropertyAttack, method), settings or {}
    own_data = not (run or profile) and settings.get("data.source", "digits") != "digits"
    if own_data and "data.property" not in settings:
        raise InputError(
            "The property to infer is missing.",
            "Name its column with --property COLUMN, or --property COLUMN=VALUE.",
        )

    def report(seat: Seat, heard: Heard, metrics: dict[int, Metrics]) -> None:
        progress(Partial(PropertyUnderWay(by_epoch=_judge(seat).by_epoch(heard, metrics))))

    with trusting(trust):
        target = staged(spec, run, profile, settings, out, resume, progress, report)
        document = property_document(target, spec, control, report)
        plots = {"scores": score_over_time(document.property, "png")}
        if tsne:
            progress(Note("Mapping each layer's features with t-SNE"))
            plots["layers"] = layer_maps(map_layers(target), document.property.name)
    paths = {name: target.run.folder / f"property-{name}.png" for name in plots}
    for name, content in plots.items():
        write_atomically(paths[name], content)
    return document.model_copy(update={"plots": [str(path) for path in paths.values()]})


def property_document(
    target: Target, spec: PropertyAttack, control: bool = False, report: Report | None = None
) -> PropertyDocument:
    """A target that always has the property can be judged only against a control."""
    heard, judge = target.hear(spec, report), _judge(target.seat)
    figures = judge.figures(spec.name, heard, metrics_by_round(target.run.markers))
    present = judge.present(heard.rounds)
    if present.any() and (control or present.all()):
        other = _control_of(target, spec, report)
        theirs = other.hear(spec, report)
        against = Control(
            run=str(other.run.folder),
            auc=auc(heard.scores()[present], theirs.scores()),
            mean_score=judge.mean_score(theirs.scores()),
            scores=_judge(other.seat).timeline(theirs),
        )
        figures = figures.model_copy(update={"control": against, "auc": figures.auc or against.auc})
    frame = framing(target, [spec], judge.plan.holdings[judge.scenario.clients[TARGET]])
    frame["warnings"] += judge.warnings(figures)
    frame["member_share"] = frame["evaluated_member_share"] = float(present.mean())
    frame["counts"] = frame["counts"].model_copy(
        update={"members": figures.target.records, "non_members": 0, "calibration": 0}
    )
    return PropertyDocument(**frame, property=figures, test_accuracy=target.final.test_accuracy)


def _judge(seat: Seat) -> PropertyJudge:
    assert seat.plan is not None
    return PropertyJudge(seat.plan())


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
