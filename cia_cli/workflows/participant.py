"""`cia attack embedding` and `property`: what a participant learns about the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.progress import Listener, Note, Partial, silent, without_rounds
from cia_cli.base.references import trusting
from cia_cli.federation.train import train_watched
from cia_cli.kinds.base import scores_by_row
from cia_cli.kinds.embedding import EMBEDDING, embedding_by_round, embedding_document
from cia_cli.kinds.membership import MembershipStage, checked_rates
from cia_cli.kinds.property import property_document
from cia_cli.kinds.property_figures import PropertyJudge
from cia_cli.kinds.streaming import Conclusions, Report, while_training
from cia_cli.reports.plots import score_over_time
from cia_cli.runs.catalogue import find_run, require_run_or_training
from cia_cli.runs.manifest import MANIFEST
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument
from cia_cli.schema.manifest import Metrics
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import EmbeddingAttack, PropertyAttack, Spec
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.opening import open_after_training, open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.workflows.attack import score_path, write_scores
from cia_cli.workflows.layer_maps import map_layers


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
    """Property inference: did another participant's records have a property, and when?

    The setting data.property names the property. The plots go into the run's folder.

    Args:
        method: A property attack from `cia plugins`.
        run: The run to attack. None trains one as `train` does, by default on digits.
        profile: A shipped profile's name, or the path of a TOML file, to train by.
        settings: Overrides by dotted key, as --set gives them.
        out: The new run's folder. None is a new one under the runs folder.
        resume: Whether to go on with `out`, or with the newest unfinished run.
        control: Whether to train once more, with a target that never has the property.
        tsne: Whether to draw each layer's features too.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_property(settings={"data.property": "slanted"}).property.auc
    """
    spec, settings = installed().find(PropertyAttack, method), settings or {}
    own_data = not (run or profile) and settings.get("data.source", "digits") != "digits"
    if own_data and "data.property" not in settings:
        raise InputError(
            "The property to infer is missing.",
            "Name its column with --property COLUMN, or --property COLUMN=VALUE.",
        )

    def report(case: TrainingCase, concluded: Conclusions, metrics: dict[int, Metrics]) -> None:
        progress(Partial(PropertyJudge.of(case).by_epoch(concluded, metrics)))

    with trusting(trust):
        case = staged(spec, run, profile, settings, out, resume, progress, report)
        document = property_document(case, spec, control, report)
        plots = {"scores": score_over_time(document.property, "png")}
        if tsne:
            progress(Note("Mapping each layer's features with t-SNE"))
            plots["layers"] = map_layers(case, document.property.name)
    paths = {name: case.run.folder / f"property-{name}.png" for name in plots}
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
    """Membership from the embedding: which texts were in the others' batches?

    Args:
        method: An embedding attack from `cia plugins`.
        run: The run to attack. None trains one as `train` does, by default on generated text.
        profile: A shipped profile's name, or the path of a TOML file, to train by.
        settings: Overrides by dotted key, as --set gives them.
        out: The new run's folder. None is a new one under the runs folder.
        resume: Whether to go on with `out`, or with the newest unfinished run.
        prior: The share of members among candidates, for which precision is restated.
        scores: A CSV file to write, with a row for each evaluated record.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_embedding().embedding.precision
    """
    spec, score_file = installed().find(EmbeddingAttack, method), score_path(scores)
    checked_rates((), prior)

    def report(case: TrainingCase, concluded: Conclusions, metrics: dict[int, Metrics]) -> None:
        progress(Partial(list(embedding_by_round(case, spec, concluded))))

    with trusting(trust):
        case = staged(spec, run, profile, settings or {}, out, resume, progress, report)
        EMBEDDING.conclusions(case, spec, report)
        by_row = scores_by_row(case, spec, "evaluate", "calibrate")
        (verdicts,) = MembershipStage(spec, (None,), prior).judged(case, by_row)
        if score_file:
            write_scores(score_file, case, case.rows("evaluate"), verdicts.scores, verdicts.flagged)
        return embedding_document(case, spec, verdicts)


def staged(
    spec: Spec,
    run: str | Path | None,
    profile: str | Path | None,
    settings: Mapping[str, Any],
    out: str | Path | None,
    resume: bool,
    progress: Listener,
    report: Report,
) -> RunCase:
    """The default profile bears the name of the attack's kind."""
    require_run_or_training(run, profile, out, resume)
    if run is not None:
        return open_case(run, None, settings, progress).seen_by(spec)
    goes_on = resume and (out is None or (find_run(out, silent) / MANIFEST).exists())
    name = profile or (None if goes_on else spec.kind)
    watch = while_training([spec], report)
    run = train_watched(name, settings, out, resume, without_rounds(progress), watch).run
    return open_after_training(run, name, settings, progress).seen_by(spec)
