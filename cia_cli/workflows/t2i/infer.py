"""`infer`: a verdict for each picture, and for the set."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.progress import Listener, Note, silent
from cia_cli.diffusion.pictures import Picture, distinct, find_pictures, printable, some
from cia_cli.diffusion.places import check_output, output_folder
from cia_cli.pictures.case import PictureCase
from cia_cli.pictures.estimate import forecast
from cia_cli.pictures.matching import Match, named_match, newest_match
from cia_cli.pictures.request import Asked, Request, likely_methods
from cia_cli.pictures.verdicts import Judge
from cia_cli.reports.picture_page import REPORT, Exhibit, inference_page
from cia_cli.schema.documents.t2i import T2IImage, T2IInferenceCounts, T2IInferenceDocument, T2ISet
from cia_cli.stats.intervals import share
from cia_cli.stats.thresholds import calibration_needed, require_rate
from cia_cli.workflows.t2i.calibrate import KnownPictures

_NO_CALIBRATION = (
    "No calibration is stored under this model's name. Without one there are scores and no "
    "verdicts: --non-members DIR makes it."
)


def infer(
    images: str | Path | Sequence[str | Path],
    *,
    model: str | Path | None = None,
    lora: str | Path | None = None,
    base: str | Path | None = None,
    shadow: str | Path | None = None,
    calibration: str | Path | None = None,
    non_members: str | Path | None = None,
    shadow_pictures: int = 0,
    method: str | None = None,
    fpr: float = 0.05,
    embedder: str | None = None,
    caption: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: Listener = silent,
) -> T2IInferenceDocument:
    """Asks whether pictures trained the model, singly and as a set, and writes a report.

    Args:
        images: Files and folders.
        model: A hub id, a diffusers folder or a .safetensors checkpoint. None is the calibration's,
            or Stable Diffusion 1.5.
        lora: A LoRA to put on the model: a .safetensors file, or a trainer's folder.
        base: The model that the fine-tuning started from. With `lora`, it is `model`.
        shadow: A model or LoRA that was tuned from that base on other pictures.
        calibration: A folder from `calibrate`. None is the newest that matches.
        non_members: A folder of like pictures that did not train the model, to calibrate on first.
        shadow_pictures: How many of those train a shadow, and stay out of the calibration.
        method: The attack. None is the calibration's, or else weight-change with a base or a
            shadow, and ti-ga without.
        fpr: The share of non-members that may be called members.
        embedder: clip, dinov2 or pixels. None is the model folder's, or clip.
        caption: The caption of every picture given.
        settings: Overrides by dotted key, as --set gives them.
        out: A new folder to write to. None is a numbered one under the runs folder.
        progress: Called with each event of the work. The events are internal.

    Example:
        infer("mine/", model="my-model", base="its-base", non_members="others/").set.verdict
    """
    require_rate(fpr)
    if calibration is not None and non_members is not None:
        raise InputError("--non-members makes a calibration, and one is given too.", "Keep one.")
    if shadow_pictures and non_members is None:
        raise InputError("--shadow-pictures are taken from the non-members.", "Give --non-members.")
    asked = Asked(model, lora, base, shadow, embedder, settings or {})
    match = None if calibration is None else Match.at(calibration)
    names = [method] if method else []
    request = match.request(asked) if match else Request.create(asked)
    request.method(method or request.default_method)
    paths = [images] if isinstance(images, str | Path) else images
    pictures = find_pictures(paths, progress, caption)
    check_output(out)
    known = None
    if non_members is not None:
        known = KnownPictures(request, None, non_members, shadow_pictures, progress)
        require_rate(fpr, len(known.non_members))

    # What can be said, and refused, before any weights load.
    if likely := match or (None if known else named_match(request, names)):
        expected, name = likely.request(asked), method or likely.default_method
        methods = likely.methods(expected, [name])
        likely.calibration.judge(methods[name], fpr).threshold()
        progress(Note(f"Calibration: {likely.name}, if the weights are still the same."))
    else:
        expected, methods = request, likely_methods(request, [method or request.default_method])
        first = known and f"Calibrating first, on {len(known.non_members):,} non-members."
        progress(Note(first or _NO_CALIBRATION))
    further, for_shadow = (known.scored, len(known.for_shadow)) if known else ([], 0)
    progress(Note(forecast(expected, methods, [*pictures, *further], for_shadow)))

    case = PictureCase(request.loaded_like(expected), progress, live=True)
    if match := match or (None if known else newest_match(case, names)):
        match.apply_to(case, [method or match.default_method])
    else:
        case.choose([method or request.default_method])
        match = known.calibration(case, None) if known else None
    return _inference(case, match, pictures, fpr, out)


def _inference(
    case: PictureCase,
    match: Match | None,
    pictures: list[Picture],
    fpr: float,
    out: str | Path | None,
) -> T2IInferenceDocument:
    """The last of the case's methods is the one that was asked for."""
    *_, method = case.methods.values()
    judge = match.calibration.judge(method, fpr) if match else None
    threshold = judge and judge.threshold()
    findings, unique = case.score(pictures), distinct(pictures, case.listener)
    own = findings[method.name]
    scores = [judge.score(each.evidence) if judge else each.evidence.score for each in own]
    together = T2ISet(p_value=None, verdict="uncalibrated")
    verdicts, warnings, members_found = [together] * len(pictures), [], None
    if match and judge and threshold:
        # Copies with other captions have other scores, and each keeps its own.
        alike = dict(zip((p.digest for p in unique), match.in_source(unique), strict=True))
        by_way = [judge.scores(finding.ways) for finding in own]
        scored = list(zip(scores, by_way, (alike[p.digest] for p in pictures), strict=True))
        verdicts = [judge.verdict([each]) for each in scored]
        together = judge.verdict([scored[pictures.index(picture)] for picture in unique])
        members_found = threshold.measure(judge.members, share) if len(judge.members) else None
        warnings = list(_warnings(case, match, pictures, judge, map(len, by_way)))

    folder = output_folder(out, "inference")
    evidence = [[each.evidence for each in row] for row in zip(*findings.values(), strict=True)]
    exhibits = [
        Exhibit(case.target, picture, evidence[row], folder, row + 1)
        for row, picture in enumerate(pictures)
    ]
    document = T2IInferenceDocument(
        setup=case.setup(),
        method=method.name,
        options=method.option_values,
        calibration=match and match.name,
        calibrate_command=None if match else _calibrate_command(case.request, method.name),
        fpr_target=threshold and threshold.fpr_target,
        counts=T2IInferenceCounts(
            images=len(pictures),
            distinct_images=len(unique),
            calibration_non_members=len(judge.reference) if judge else 0,
        ),
        images=[
            T2IImage(
                **dict(verdicts[row]),
                path=printable(picture.path),
                score=scores[row],
                caption=own[row].caption or None,
                features=own[row].evidence.features,
                contact_sheet=exhibits[row].contact_sheet,
                embedding=exhibits[row].embedding,
            )
            for row, picture in enumerate(pictures)
        ],
        set=together,
        members_found=members_found,
        report=printable(folder / REPORT),
        warnings=warnings,
    )
    write_atomically(folder / REPORT, inference_page(document, exhibits, judge).encode())
    return document


def _warnings(
    case: PictureCase, match: Match, pictures: Sequence[Picture], judge: Judge, ways: Iterable[int]
) -> Iterator[str]:
    if more := [count for count in ways if count > judge.ways]:
        tries = math.ceil(max(more) / judge.ways)
        needed = calibration_needed(judge.fpr / tries)
        yield (
            f"{len(more):,} picture(s) were scored in more orientations or captions than the "
            f"calibration's, so their p-values are multiplied by up to {tries}, and a verdict "
            f"takes {needed:,.0f} non-members. Give both sets alike."
        )
    if seen := match.overlap(pictures):
        yield f"In the calibration, so their p-values do not hold: {some(seen)}."
    yield from match.warnings(case, pictures)
    unchecked = "" if match.calibration.source else ", which this calibration cannot check"
    yield (
        "A p-value holds only if the picture comes from the same source as the calibration's "
        f'non-members{unchecked}. "No evidence" does not mean "not a member".'
    )


def _calibrate_command(request: Request, method: str) -> str:
    asked = request.asked
    words = ["cia", "t2i", "calibrate", "--model", printable(request.model), "--method", method]
    for flag, name in (("--lora", asked.lora), ("--base", asked.base), ("--shadow", asked.shadow)):
        words += [flag, printable(name)] if name else []
    words += ["--embedder", asked.embedder] if asked.embedder else []
    afforded = {f"t2i.{method}.{k}": v for k, v in request.settings.t2i.get(method, {}).items()}
    for key, value in {**asked.overrides, **afforded}.items():
        words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join([*words, "--non-members", "DIR"])
