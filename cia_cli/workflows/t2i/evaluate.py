"""`evaluate`: how well each method tells known members from known non-members."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.base.arrays import Flags
from cia_cli.base.errors import InputError
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.diffusion.pictures import Picture, labelled_pictures, some
from cia_cli.evaluation.blind import FOLDS, blind_control
from cia_cli.evaluation.pictures.calibration import Judge
from cia_cli.evaluation.pictures.case import PictureCase
from cia_cli.evaluation.pictures.findings import Finding
from cia_cli.evaluation.pictures.matching import Match, newest_match, stored_calibrations
from cia_cli.evaluation.pictures.request import Method, Request, choose_methods
from cia_cli.schema.documents.t2i import (
    T2ICounts,
    T2IEvaluationDocument,
    T2IMethodResult,
    T2ISkipped,
)
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.thresholds import require_rate

_SETS_DIFFER = (
    "The blind control beats chance without seeing the model: the two sets differ in more than "
    "membership, and these figures overstate leakage."
)


def evaluate(
    members: str | Path,
    non_members: str | Path,
    *,
    calibration: str | Path | None = None,
    model: str | Path | None = None,
    lora: str | Path | None = None,
    methods: Sequence[str] = (),
    fpr: float = 0.05,
    embedder: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Listener = silent,
) -> T2IEvaluationDocument:
    """Compares attacks on labelled pictures, beside a control that never sees the model.

    Args:
        members: A folder of pictures that trained the model.
        non_members: A folder of pictures from the same source that did not train the model.
        calibration: A folder from `calibrate`. None is the newest that matches.
        model: A hub id, a diffusers folder or a .safetensors checkpoint. None is the calibration's.
        lora: A .safetensors LoRA to put on the model.
        methods: The attacks. None given: all that the calibration holds.
        fpr: The share of non-members that may be called members.
        embedder: clip, dinov2 or pixels. None is the model folder's, or clip.
        settings: Overrides by dotted key, as --set gives them.
        progress: Called with each event of the work. The events are internal.

    Example:
        evaluate("in/", "out/", model="my-model").methods[0].auc
    """
    require_rate(fpr)
    match = None if calibration is None else Match.at(calibration)
    if match is None and model is None and (stored := stored_calibrations(progress)):
        match = stored[0]
        progress(Note(f"Using the newest calibration, {match.name}"))
    request = (match.request if match else Request.create)(model, lora, embedder, settings or {})
    for name in methods:
        request.method(name)
    inside, outside = labelled_pictures(members, non_members, progress)
    pictures = [*inside, *outside]
    if match:
        _usable(match, request, methods, pictures, fpr)

    case = PictureCase(request, progress)
    match = match or newest_match(case, request, methods, progress)
    if match:
        chosen, skipped = _usable(match, request, methods, pictures, fpr)
        match.require_weights(case, chosen)
        warnings = list(match.warnings(case, chosen, pictures))
    else:
        captioned = all(picture.caption is not None for picture in pictures)
        chosen, skipped = choose_methods(request, methods, case.target.takes_text, captioned, False)
        warnings = ["No calibration matches, so there is no threshold: only AUC is measured."]
    findings = case.score(pictures, chosen)

    is_member = np.arange(len(pictures)) < len(inside)
    results = []
    for name in dict.fromkeys(methods or chosen):
        method = chosen[name]
        judge = match.calibration.judge(method) if match else None
        results.append(_result(method, judge, findings, is_member, fpr))
    blind = blind_control(inside, outside, case.target.resolution)
    if blind.sets_differ:
        warnings.append(_SETS_DIFFER)
    elif blind.auc is None:
        warnings.append(f"The blind control needs {FOLDS} members and {FOLDS} non-members.")
    return T2IEvaluationDocument(
        setup=case.setup(chosen),
        calibration=match.name if match else None,
        fpr_target=fpr if match else None,
        member_share=len(inside) / len(pictures),
        counts=T2ICounts(members=len(inside), non_members=len(outside)),
        methods=results,
        blind=blind,
        skipped=skipped,
        warnings=warnings,
    )


def _usable(
    match: Match, request: Request, names: Sequence[str], pictures: Sequence[Picture], fpr: float
) -> tuple[dict[str, Method], list[T2ISkipped]]:
    """The methods that this calibration can judge on these pictures at this rate."""
    if seen := match.overlap(pictures):
        raise InputError(
            f"{len(seen):,} of the pictures were in the calibration {match.name}: {some(seen)}.",
            "Evaluate on pictures that neither fitted a method nor set its threshold.",
        )
    require_rate(fpr, len(match.calibration.non_members))
    usable, skipped = [], []
    for name in names or match.calibration.methods:
        method = match.methods(request, [name])[name]
        try:
            if method.spec.decision is None:
                require_rate(fpr, match.calibration.threshold_size(method))
            usable.append(name)
        except InputError as error:
            reason = f"some non-members went to fit it. {error.cause}".rstrip(".")
            if names:
                raise InputError(f"Cannot run {name}: {reason}.", error.remedy) from error
            skipped.append(T2ISkipped(name=name, reason=reason))
    if not usable:
        return _usable(match, request, list(match.calibration.methods), pictures, fpr)
    return match.methods(request, usable), skipped


def _result(
    method: Method,
    judge: Judge | None,
    findings: Mapping[str, Sequence[Finding]],
    is_member: Flags,
    fpr: float,
) -> T2IMethodResult:
    own = findings[method.name]
    scores = judge.scores(own) if judge else np.array([one.evidence.score for one in own])
    tpr = tnr = accuracy = fpr_target = None
    if judge:
        threshold = judge.threshold(fpr)
        tpr = threshold.measure(scores[is_member], share)
        tnr = threshold.measure(scores[~is_member], lambda flagged: share(~flagged))
        accuracy = threshold.measure(scores, lambda flagged: share(flagged == is_member))
        fpr_target = threshold.fpr_target
    seconds = sum(one.seconds for name in (method.name, *method.inputs) for one in findings[name])
    return T2IMethodResult(
        method=method.name,
        options=method.option_values,
        auc=auc(scores[is_member], scores[~is_member]),
        tpr=tpr,
        tnr=tnr,
        accuracy=accuracy,
        fpr_target=fpr_target,
        seconds_per_image=seconds / len(own),
    )
