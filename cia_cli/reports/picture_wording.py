"""What the verdicts on pictures mean, for the terminal and the page alike."""

from collections.abc import Iterator

from cia_cli.reports.figures import percent
from cia_cli.schema.documents.t2i import T2IImage, T2IInferenceDocument, T2ISet, T2ISetup

CHOOSING = (
    "Non-members should be the same kind of picture as yours, made and saved the same way, and "
    "captioned alike: later work by the same hand, or the rest of the same shoot."
)


def read_as(setup: T2ISetup) -> str:
    skip = f", clip skip {setup.clip_skip}" if (setup.clip_skip or 1) > 1 else ""
    return f"{setup.family}, {setup.resolution} pixels, {setup.prediction}{skip}"


def verdict(judged: T2IImage | T2ISet) -> str:
    return "no verdict" if judged.in_source is False else judged.verdict


def headline(document: T2IInferenceDocument) -> str:
    images, whole = document.images, document.set
    if whole.verdict == "uncalibrated":
        why = "unlike the calibration's pictures" if document.calibration else "no calibration"
        return f"No verdict: {why}"
    if found := sum(image.verdict == "member" for image in images):
        if whole.verdict == "member":
            return f"Evidence that {found:,} of {len(images):,} picture(s) trained the model"
        return f"{found:,} of {len(images):,} stand out, but the set as a whole shows no evidence"
    if whole.verdict == "member":
        return "Evidence that some of these pictures trained the model"
    return "No evidence of training"


def reading(document: T2IInferenceDocument) -> Iterator[str]:
    if not document.calibration:
        return
    if unlike := sum(image.in_source is False for image in document.images):
        yield (
            f"{unlike:,} picture(s) get no verdict. They are unlike the calibration's in colour, "
            f"detail or layout, which moves a score by itself. {CHOOSING}"
        )
    if document.set.verdict == "uncalibrated":
        return
    if document.fpr_target is None:
        yield "Verdicts follow the method's own rule, whose false-positive rate is unknown."
    else:
        yield f"A member has p <= {document.fpr_target:g}, as will up to that share of non-members."
    if document.counts.distinct_images > 1:
        yield "The set's verdict is about some of its pictures, not about each one."
    if any(image.verdict == "no evidence" for image in document.images):
        yield (
            f"This calibration finds {percent(document.members_found)} of its known members."
            if document.members_found
            else "What share of members this would find is unknown. That takes a calibration with "
            "--members, and a method that is not fitted on them."
        )
