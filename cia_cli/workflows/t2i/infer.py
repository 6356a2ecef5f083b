"""`infer`: a verdict for each picture, and for the set."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Floats
from cia_cli.base.progress import Listener, silent
from cia_cli.diffusion.pictures import distinct, find_pictures, printable, some
from cia_cli.diffusion.places import check_output
from cia_cli.evaluation.pictures.case import PictureCase
from cia_cli.evaluation.pictures.matching import SAME_SOURCE, Match, newest_match
from cia_cli.evaluation.pictures.request import Request, choose_methods
from cia_cli.schema.documents.t2i import (
    PictureVerdict,
    T2IImage,
    T2IInferenceCounts,
    T2IInferenceDocument,
    T2ISet,
)
from cia_cli.stats.thresholds import p_values, require_rate
from cia_cli.workflows.t2i.exhibits import save_exhibits


def infer(
    images: str | Path | Sequence[str | Path],
    *,
    model: str | Path | None = None,
    lora: str | Path | None = None,
    calibration: str | Path | None = None,
    method: str = "ti-ga",
    fpr: float = 0.05,
    embedder: str | None = None,
    caption: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: Listener = silent,
) -> T2IInferenceDocument:
    """Asks whether pictures trained the model, singly and as a set.

    Args:
        images: Files and folders.
        model: A hub id, a diffusers folder or a .safetensors checkpoint. None is the calibration's,
            or Stable Diffusion 1.5.
        lora: A .safetensors LoRA to put on the model.
        calibration: A folder from `calibrate`. None is the newest that matches.
        method: The attack.
        fpr: The share of non-members that may be called members.
        embedder: clip, dinov2 or pixels. None is the model folder's, or clip.
        caption: The caption of every picture given.
        settings: Overrides by dotted key, as --set gives them.
        out: A new folder to write to. None is a numbered one under the runs folder.
        progress: Called with each event of the work. The events are internal.

    Example:
        infer("mine/", model="my-model", method="loss").set.verdict
    """
    require_rate(fpr)
    overrides = settings or {}
    match = None if calibration is None else Match.at(calibration)
    request = (match.request if match else Request.create)(model, lora, embedder, overrides)
    asked = request.method(method)
    if match:
        match.methods(request, [method])
        match.calibration.judge(asked).threshold(fpr)
    paths = [images] if isinstance(images, str | Path) else images
    pictures = find_pictures(paths, progress, caption)
    check_output(out)

    case = PictureCase(request, progress, live=True)
    match = match or newest_match(case, request, [method], progress)
    if match:
        methods = match.methods(request, [method])
        match.require_weights(case, methods)
        judge = match.calibration.judge(asked)
        threshold = judge.threshold(fpr)
    else:
        methods, _ = choose_methods(request, [method], case.target.takes_text, True, can_fit=False)
    findings = case.score(pictures, methods)

    row_of = {picture.path: row for row, picture in enumerate(pictures)}
    rows = [row_of[picture.path] for picture in distinct(pictures, progress)]
    scores = np.array([finding.evidence.score for finding in findings[method]])
    chances: list[float | None] = [None] * len(pictures)
    verdicts: list[PictureVerdict] = ["uncalibrated"] * len(pictures)
    whole, warnings = T2ISet(p_value=None, verdict="uncalibrated"), []
    if match:
        scores = judge.scores(findings[method])
        chances = p_values(scores, judge.reference).tolist()
        verdicts = [_verdict(flagged) for flagged in threshold.flag(scores)]
        together = set_p_value(scores[rows], judge.reference)
        verdict = _verdict(together <= fpr) if len(rows) > 1 else verdicts[0]
        whole = T2ISet(p_value=together, verdict=verdict)
        warnings = [*match.warnings(case, methods, pictures), SAME_SOURCE]
        if seen := match.overlap(pictures):
            warnings.insert(0, f"In the calibration, so their p-values do not hold: {some(seen)}.")

    evidence = [[own[row].evidence for own in findings.values()] for row in range(len(pictures))]
    exhibits = save_exhibits(case.target, pictures, evidence, out)
    return T2IInferenceDocument(
        setup=case.setup(methods),
        method=method,
        options=asked.option_values,
        calibration=match.name if match else None,
        calibrate_command=None
        if match
        else _calibrate_command(request, method, embedder, overrides),
        fpr_target=threshold.fpr_target if match else None,
        counts=T2IInferenceCounts(
            images=len(pictures),
            distinct_images=len(rows),
            calibration_non_members=len(judge.reference) if match else 0,
        ),
        images=[
            T2IImage(
                path=picture.name,
                score=scores[row],
                p_value=chances[row],
                verdict=verdicts[row],
                caption=findings[method][row].caption or None,
                features={k: list(v) for k, v in findings[method][row].evidence.features.items()},
                contact_sheet=exhibits[row].contact_sheet,
                embedding=exhibits[row].embedding,
            )
            for row, picture in enumerate(pictures)
        ],
        set=whole,
        warnings=warnings,
    )


def set_p_value(scores: Floats, reference: Floats) -> float:
    """A one-sided rank test. For one picture it is that picture's own p-value."""
    if len(scores) == 1:
        return float(p_values(scores, reference)[0])
    chance = stats.mannwhitneyu(scores, reference, alternative="greater").pvalue
    return float(np.nan_to_num(chance, nan=1))


def _verdict(flagged: bool) -> PictureVerdict:
    return "member" if flagged else "no evidence"


def _calibrate_command(
    request: Request, method: str, embedder: str | None, overrides: Mapping[str, Any]
) -> str:
    model = printable(Path(request.model))
    words = ["cia", "t2i", "calibrate", "--model", model, "--method", method]
    words += ["--lora", printable(Path(request.lora))] if request.lora else []
    words += ["--embedder", embedder] if embedder else []
    for key, value in overrides.items():
        words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join([*words, "--non-members", "DIR"])
