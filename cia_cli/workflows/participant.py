"""`cia attack property`: did the others' records have a property, and when?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.progress import Listener, Note, Partial, silent, without_rounds
from cia_cli.base.references import trusting
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.kinds.embedding import embedding_by_round, embedding_document
from cia_cli.evaluation.kinds.membership import MembershipStage, checked_rates
from cia_cli.evaluation.kinds.property import judge_of, property_document
from cia_cli.evaluation.seat import Listening, Seat
from cia_cli.evaluation.streaming import Heard, Report, listening
from cia_cli.federation.train import train_watched
from cia_cli.reports.property_plots import layer_maps, score_over_time
from cia_cli.runs.catalogue import find_run, require_run_or_training
from cia_cli.runs.manifest import MANIFEST
from cia_cli.schema.documents.participant import (
    EmbeddingDocument,
    EmbeddingUnderWay,
    PropertyDocument,
    PropertyUnderWay,
)
from cia_cli.schema.manifest import Metrics
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import EmbeddingAttack, PropertyAttack
from cia_cli.workflows.layer_maps import map_layers
from cia_cli.workflows.score_file import ScoreFile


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
        progress(Partial(PropertyUnderWay(by_epoch=judge_of(seat).by_epoch(heard, metrics))))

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


def attack_embedding(
    method: str = "embedding-words",
    *,
    run: str | Path | None = None,
    profile: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    prior: float | None = None,
    scores: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> EmbeddingDocument:
    """Attacks `run`, or one that it trains as `train` does, by default on generated text."""
    spec, score_file = installed().find(EmbeddingAttack, method), ScoreFile.at(scores)
    checked_rates((), prior)

    def report(seat: Seat, heard: Heard, metrics: dict[int, Metrics]) -> None:
        progress(Partial(EmbeddingUnderWay(by_round=embedding_by_round(seat, spec, heard))))

    with trusting(trust):
        target = staged(spec, run, profile, settings or {}, out, resume, progress, report)
        target.hear(spec, report)
        by_row = target.scores_by_row(spec, "evaluate", "calibrate")
        (verdicts,) = MembershipStage(spec, (None,), prior).judged(target, by_row)
        if score_file:
            score_file.write(target, target.rows("evaluate"), verdicts.scores, verdicts.flagged)
        return embedding_document(target, spec, verdicts)


def staged(
    spec: Listening,
    run: str | Path | None,
    profile: str | Path | None,
    settings: Mapping[str, Any],
    out: str | Path | None,
    resume: bool,
    progress: Listener,
    report: Report,
) -> Target:
    """The default profile bears the name of the attack's kind."""
    require_run_or_training(run, profile, out, resume)
    if run is not None:
        return Target.open(run, None, settings, progress).facing(spec.view)
    goes_on = resume and (out is None or (find_run(out, silent) / MANIFEST).exists())
    name = profile or (None if goes_on else spec.kind)
    watch = listening([spec], report)
    run = train_watched(name, settings, out, resume, without_rounds(progress), watch).run
    return Target.after_training(run, name, settings, progress).facing(spec.view)
