"""`cia attack embedding` and `property`: what a participant learns about the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import nn

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import derive_rng
from cia_cli.base.progress import Listener, Note, Partial, silent, track, without_rounds
from cia_cli.base.references import trusting
from cia_cli.core.records import Records
from cia_cli.federation.train import train_watched
from cia_cli.kinds.base import scores_by_row
from cia_cli.kinds.embedding import EMBEDDING, embedding_by_round, embedding_document
from cia_cli.kinds.membership import MembershipStage, checked_rates
from cia_cli.kinds.property import property_document
from cia_cli.kinds.property_figures import PropertyJudge
from cia_cli.kinds.streaming import Conclusions, Report, while_training
from cia_cli.models.architecture import build
from cia_cli.reports.plots import layer_maps, score_over_time
from cia_cli.runs.catalogue import find_run, require_run_or_training
from cia_cli.runs.manifest import MANIFEST
from cia_cli.schema.documents.participant import EmbeddingDocument, PropertyDocument
from cia_cli.schema.manifest import Metrics
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import EmbeddingAttack, PropertyAttack, Spec
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.opening import open_after_training, open_case, open_for_output
from cia_cli.sources.run_case import RunCase
from cia_cli.tasks.catalogue import task_of
from cia_cli.workflows.attack import score_path, write_scores

_RECORDS_A_SIDE, _MOST_LAYERS, _COMPONENTS, _PERPLEXITY = 300, 5, 50, 30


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
        out: The new run's folder. None is a new one under the runs folder. With a `run`, it is a
            folder for the plots and the control.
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
        case = _staged(spec, run, profile, settings, out, resume, progress, report)
        document = property_document(case, spec, control, report)
        folder = case.run.output
        plots = {folder / "property-scores.png": score_over_time(document.property, "png")}
        if tsne:
            progress(Note("Mapping each layer's features with t-SNE"))
            plots[folder / "property-layers.png"] = _map_layers(case, document.property.name)
    for path, content in plots.items():
        write_atomically(path, content)
    return document.model_copy(update={"plots": list(map(str, plots))})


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
        case = _staged(spec, run, profile, settings or {}, out, resume, progress, report)
        EMBEDDING.conclusions(case, spec, report)
        by_row = scores_by_row(case, spec, "evaluate", "calibrate")
        (verdicts,) = MembershipStage(spec, (None,), prior).judged(case, by_row)
        if score_file:
            write_scores(score_file, case, case.rows("evaluate"), verdicts.scores, verdicts.flagged)
        return embedding_document(case, spec, verdicts)


def _staged(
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
    require_run_or_training(run, profile, resume)
    if run is not None and isinstance(spec, PropertyAttack):
        return open_for_output(run, out, settings, progress).seen_by(spec)
    if run is not None:
        if out is not None:
            raise InputError("This attack on a run writes nothing to --out.", "Leave it out.")
        return open_case(run, None, settings, progress).seen_by(spec)
    goes_on = resume and (out is None or (find_run(out, silent) / MANIFEST).exists())
    name = profile or (None if goes_on else spec.kind)
    watch = while_training([spec], report)
    run = train_watched(name, settings, out, resume, without_rounds(progress), watch).run
    return open_after_training(run, name, settings, progress).seen_by(spec)


def _map_layers(case: RunCase, property_name: str) -> bytes:
    """t-SNE maps of the final model's layers, on as many records with the property as without."""
    judge, rng = PropertyJudge.of(case), derive_rng(case.profile.attack.seed, "t-SNE")
    dataset, flags = judge.plan.dataset, judge.scenario.has_property
    order = rng.permutation(dataset.in_content_order(np.arange(len(flags))))
    sides = [order[flags[order] == side] for side in (True, False)]
    size = min(_RECORDS_A_SIDE, *map(len, sides))
    rows = rng.permutation(np.concatenate([side[:size] for side in sides]))
    network = build(case.architecture, case.rounds[-1].result(), case.runtime)
    features = _features(network, dataset.records[rows].to(case.runtime.device))
    points, labels = {}, dataset.label_groups[rows]
    for name, values in track(features.items(), "Layers", len(features), case.listener):
        reduced = PCA(min(_COMPONENTS, *values.shape), random_state=0).fit_transform(values)
        tsne = TSNE(perplexity=min(_PERPLEXITY, len(rows) / 4), init="random", random_state=0)
        points[name] = tsne.fit_transform(reduced)
    return layer_maps(points, labels, dataset.group_names, property_name, flags[rows])


@torch.no_grad()
def _features(network: nn.Module, records: Records) -> dict[str, Floats]:
    """What each layer hands to the next, so after its pooling and activation."""
    names = {m: name for name, m in network.named_modules() if list(m.parameters(recurse=False))}
    given: dict[str, torch.Tensor] = {}
    for layer in names:
        layer.register_forward_pre_hook(lambda m, args: given.__setitem__(names[m], args[0].cpu()))
    logits = task_of(network).forward(network, records).cpu()
    made = list(zip(given, [*list(given.values())[1:], logits], strict=True))
    made = [(name, each) for name, each in made[:-1] or made if len(each) == len(records)]
    places = np.unique(np.linspace(0, len(made) - 1, _MOST_LAYERS).round().astype(int))
    # A sequence is averaged over its positions.
    return {
        name: (values.mean(dim=1) if values.ndim == 3 else values.flatten(1)).float().numpy()
        for name, values in (made[place] for place in places)
    }
