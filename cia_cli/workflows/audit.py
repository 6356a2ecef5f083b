"""`cia audit`: trains or takes a run, attacks it, judges it and writes the report."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from cia_cli.base.errors import GateError, InputError, UnfaithfulError, listed
from cia_cli.base.files import replaceable_file, write_atomically
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.base.references import trusting
from cia_cli.core.stream import Round
from cia_cli.core.task import Task
from cia_cli.federation.plan import Plan
from cia_cli.federation.train import train_watched
from cia_cli.kinds.audit.effort import sampled
from cia_cli.kinds.audit.estimate import estimate
from cia_cli.kinds.audit.recoveries import sensitive_columns
from cia_cli.kinds.audit.selection import Selection
from cia_cli.kinds.streaming import while_training
from cia_cli.runs.catalogue import find_run, require_run_or_training
from cia_cli.runs.manifest import MANIFEST
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.custom import run_of_source, source_of
from cia_cli.sources.estimator import open_estimator
from cia_cli.sources.fine_tune import open_weights
from cia_cli.sources.opening import open_after_training, open_for_output, open_new
from cia_cli.sources.predictions import run_of_predictions
from cia_cli.sources.published import as_vouched, require_fitting_base
from cia_cli.verdict.commands import Commands
from cia_cli.verdict.gate import judge
from cia_cli.verdict.limits import Limit, is_on_quality
from cia_cli.verdict.premises import checked_facts
from cia_cli.verdict.quality import QualityLimit, judge_quality
from cia_cli.verdict.severity import severity
from cia_cli.verdict.steps import next_step
from cia_cli.workflows import provenance, unknown
from cia_cli.workflows.findings import examine
from cia_cli.workflows.follow_up import follow_up
from cia_cli.workflows.report import REPORT, store_audit
from cia_cli.workflows.riskiest import ranking_path, write_ranking
from cia_cli.workflows.subject import remember_weights, subject_of

_P_VALUES = "p-values.csv"


def audit(
    run: str | Path | None = None,
    *,
    profile: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    quick: bool = False,
    fail_above: Mapping[str, float] | None = None,
    fail_below: Mapping[str, float] | None = None,
    vouch: str | Sequence[str] = (),
    weights: str | Path | None = None,
    base: str | Path | None = None,
    checkpoints: str | Path | None = None,
    predictions: str | Path | None = None,
    estimator: Any = None,
    model: str | None = None,
    preprocess: str | None = None,
    members: Any = None,
    non_members: Any = None,
    records: str | Path | None = None,
    canaries: int | str | Path | None = None,
    scores: str | Path | None = None,
    riskiest: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> AuditDocument:
    """Runs every attack that applies, gives a verdict and writes the report.

    Args:
        run: The run to audit, or a path that a plugin's source takes. Without it,
            `weights` or `predictions`, one is trained.
        profile: A shipped profile's name, or the path of a TOML file, to train by.
        settings: Overrides by dotted key, as --set gives them. With a run, data.source says where
            its data has moved to.
        out: The new run's folder. None is a new one under the runs folder. With a `run`, it is a
            folder for the report, which otherwise goes into the run.
        resume: Whether to go on with `out`, or with the newest unfinished run.
        only: The names of the attacks to run. By default, all of them run.
        skip: The attacks to leave out.
        quick: Whether to run the strongest attacks alone, on a sample of the records.
        fail_above: Limits on the leak, or on a metric such as log_loss of which less is better.
            Their outcomes are the result's `gate`.
        fail_below: Limits on a metric such as accuracy, or site.accuracy for every site's.
        vouch: Facts that only you know, to close open premises: members, non-members, model,
            independence, privacy or no-base. The report says what was vouched for.
        weights: A safetensors or .npz file, or a folder from save_pretrained, in place of a run.
        base: What the training began from: hf:ID, timm:NAME, a folder or a file of weights.
        checkpoints: A folder of checkpoints that are published with `weights`.
        predictions: A table of a model's outputs, with a member column, in place of a run.
        estimator: A fitted scikit-learn model, or one with that interface, in place of a run.
        model: A built-in or torchvision name, timm:NAME, hf:ID, or your code as path.py:name.
        preprocess: Your function from a record to the model's input, as path.py:name.
        members: The path of records that trained the model. With an `estimator`, it may be the
            pair (X, y).
        non_members: Records from the same source that did not train it, in the same form.
        records: Records of unknown membership, which get p-values. They need no labels.
        canaries: How many canaries to plant in a new run, or the folder that `canaries` wrote.
        scores: The CSV file for the p-values of `records`. None is p-values.csv in the run.
        riskiest: A CSV file to write, with the row of each member, the most exposed first.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        audit("runs/first", fail_above={"server.tpr": 0.05}).gate[0].outcome
    """
    named: dict[str, object] = {"model.name": model, "data.preprocess": preprocess}
    named |= {"records.unknown": records, "model.base": base}
    named["canaries" if isinstance(canaries, int) else "records.canaries"] = canaries
    if estimator is None:
        named |= {"records.members": members, "records.non_members": non_members}
    settings = {**(settings or {}), **{k: str(v) for k, v in named.items() if v is not None}}
    selection = Selection.named(only, skip, quick)
    above, below = (fail_above or {}).items(), (fail_below or {}).items()
    limits = [Limit.named(name, value) for name, value in above if not is_on_quality(name)]
    on_quality = [QualityLimit(*each, "above") for each in above if is_on_quality(each[0])]
    on_quality += [QualityLimit(*each, "below") for each in below]
    gated, require_metrics = bool(limits or on_quality), partial(_require_metrics, on_quality)
    vouched, source = checked_facts(vouch), source_of(run) if run else None
    require_run_or_training(run, profile, resume)
    models: dict[str, object] = {"a run": run, "--weights": weights, "--predictions": predictions}
    models |= {"an estimator": estimator, "a training": profile or resume or None}
    given = [name for name, each in models.items() if each is not None]
    _require_fitting(given, scores, checkpoints, settings)
    scores = scores and replaceable_file(scores, "--scores", "a file of p-values", unknown.OPENING)
    ranking = None if riskiest is None else ranking_path(riskiest, selection, scores, out)
    handed_over, to_train = {*given} - {"a training"}, profile or settings.get("data.source")
    if gated and not (handed_over or _is_named(to_train, out, resume)):
        raise GateError(
            "A gate does not judge a run that was picked by default.",
            "Name the run, or say what to train with --profile or --data.",
        )
    with trusting(trust):
        try:
            if weights is not None:
                case = open_weights(weights, checkpoints, out, settings, progress)
                remember_weights(case, weights)
            elif estimator is not None:
                sides = members, non_members
                case = open_estimator(estimator, *sides, out, settings, progress, require_metrics)
            elif predictions is not None:
                case = open_new(run_of_predictions(predictions, out, settings), {}, progress)
            elif run and source:
                case = open_new(run_of_source(source, run, out), settings, progress)
            elif run is not None:
                case = open_for_output(run, out, settings, progress)
            else:
                watch = partial(_watch, selection, on_quality)
                trained = train_watched(profile, settings, out, resume, progress, watch)
                case = open_after_training(trained.run, profile, settings, progress)
        except UnfaithfulError as error:
            raise GateError(error.cause, error.remedy) if gated else error from None
        try:
            require_metrics(case.task)
        except InputError:
            # A run that was just made of the user's files would be in the way of the next try.
            if source or weights is not None or predictions is not None:
                shutil.rmtree(case.run.folder)
            raise
        if "model.base" in settings:
            require_fitting_base(case)
        case = as_vouched(case, vouched)
        # A new run keeps the settings that made it, unless it is a recording.
        further = settings if run or weights is not None else {}
        subject = subject_of(case)
        facts = follow_up(case, further, vouched, ranking is not None, limits)
        specs = [spec for spec in selection.chosen if not selection.excludes(spec, case)]
        case = sampled(case) if quick else case
        if wait := estimate(case, specs):
            progress(Note(wait))
        findings = examine(case, selection, limits, vouched)
    if findings.unknown:
        path = Path(scores or case.run.output / _P_VALUES)
        # Recovered labels are private, and a run gets passed around.
        write_atomically(path, unknown.p_value_csv(findings.unknown, with_labels=bool(scores)))
        written = findings.unknown.model_copy(update={"file": str(path)})
        findings = findings.model_copy(update={"unknown": written})
    gate = [judge(limit, findings) for limit in limits]
    gate += [judge_quality(limit, findings) for limit in on_quality]
    folder = case.run.folder.resolve() if case.run.folder.name in ("", "..") else case.run.folder
    commands = Commands(str(folder), facts.reopening, facts.vouched, gate)
    document = AuditDocument(
        **dict(findings),
        run=str(case.run.folder),
        report=str(case.run.output / REPORT),
        created=datetime.now(UTC),
        gate=gate,
        severity=severity(findings),
        next_steps=[str(next_step(findings, facts, commands))],
        subject=subject,
        follow_up=facts,
        settings=provenance.settings(case),
        versions=provenance.versions(case),
    )
    document = store_audit(case.run.output, document)
    if ranking is None:
        return document
    # It comes last, so that the audit is kept if this fails.
    with trusting(trust):
        return document.model_copy(update={"riskiest": write_ranking(ranking, case, findings)})


def _require_metrics(limits: Sequence[QualityLimit], task: Task) -> None:
    for limit in limits:
        limit.require_among(task.metrics)


def _watch(
    selection: Selection, limits: Sequence[QualityLimit], plan: Plan
) -> Callable[[RunWriter, Round], None] | None:
    """A metric or a sensitive column that the run would lack is refused before any training."""
    _require_metrics(limits, plan.dataset.task)
    sensitive_columns(TrainingCase.of_plan(plan))
    return while_training(selection.chosen)(plan)


def _require_fitting(
    given: Sequence[str], scores: object, checkpoints: object, settings: Mapping[str, Any]
) -> None:
    """`given` names what was handed over to audit, or to train."""
    if len(given) > 1:
        raise InputError(f"An audit is of one model, and there are {listed(given)}.", "Keep one.")
    if checkpoints and given != ["--weights"]:
        raise InputError("--checkpoints go with --weights.", "Give the final model with --weights.")
    if given in ([], ["a training"]) and {"records.members", "records.non_members"} & {*settings}:
        raise InputError(
            "--members and --non-members are records of a model that exists, and none is named.",
            "Give a run or --weights FILE. To train on your data, use --data.",
        )
    if scores and "records.unknown" not in settings:
        raise InputError(
            "--scores takes the p-values of --records, and those are not given.",
            "For the evaluated records' scores, use `cia attack mia --scores`.",
        )


def _is_named(what_to_train: object, out: str | Path | None, resume: bool) -> bool:
    if not resume:
        return bool(what_to_train)
    return out is not None and bool(what_to_train or (find_run(out, silent) / MANIFEST).exists())
