"""`calibrate`: scores pictures whose membership is known."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cia_cli.base.files import write_atomically
from cia_cli.base.progress import Listener, silent
from cia_cli.base.version import __version__
from cia_cli.diffusion.pictures import labelled_pictures, printable
from cia_cli.diffusion.places import check_output, output_folder
from cia_cli.evaluation.pictures.calibration import (
    FILE,
    Calibration,
    StoredEvidence,
    StoredMethod,
    StoredPicture,
    can_fit,
)
from cia_cli.evaluation.pictures.case import PictureCase
from cia_cli.evaluation.pictures.request import Request, choose_methods
from cia_cli.schema.documents.t2i import T2ICalibratedMethod, T2ICalibrationDocument, T2ICounts


def calibrate(
    model: str | Path,
    non_members: str | Path,
    members: str | Path | None = None,
    *,
    lora: str | Path | None = None,
    methods: Sequence[str] = (),
    embedder: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: Listener = silent,
) -> T2ICalibrationDocument:
    """Scores pictures whose membership is known, and stores what verdicts are judged by.

    Args:
        model: A hub id, a diffusers folder or a .safetensors checkpoint.
        non_members: A folder of pictures from the same source that did not train the model.
        members: A folder of pictures that did. Some methods need them.
        lora: A .safetensors LoRA to put on the model.
        methods: The attacks. None given: all that apply.
        embedder: clip, dinov2 or pixels. None is the model folder's, or clip.
        settings: Overrides by dotted key, as --set gives them.
        out: A new folder to write to. None is a numbered one under the runs folder.
        progress: Called with each event of the work. The events are internal.

    Example:
        calibrate("my-model", "held-out/", methods=["loss"]).calibration
    """
    request = Request.create(model, lora, embedder, settings or {})
    for name in methods:
        request.method(name)
    inside, outside = labelled_pictures(members, non_members, progress)
    pictures = [*inside, *outside]
    check_output(out)

    case = PictureCase(request, progress)
    captioned = all(picture.caption is not None for picture in pictures)
    chosen, skipped = choose_methods(
        request, methods, case.target.takes_text, captioned, can_fit(len(inside), len(outside))
    )
    findings = case.score(pictures, chosen)

    def evidence(name: str, row: int) -> StoredEvidence:
        found = findings[name][row].evidence
        features = found.features if chosen[name].spec.fit else {}
        return StoredEvidence(score=found.score, features={k: list(v) for k, v in features.items()})

    rows = [
        StoredPicture(
            digest=picture.digest,
            captioned=picture.caption is not None,
            evidence={name: evidence(name, row) for name in chosen},
        )
        for row, picture in enumerate(pictures)
    ]
    setup, options = case.setup(chosen), request.settings.model
    calibration = Calibration(
        created=datetime.now(UTC),
        cia_version=__version__,
        setup=setup.model_copy(
            update={"model": _from_anywhere(request.model), "lora": _from_anywhere(request.lora)}
        ),
        model_options=options.model_copy(update={"config": _from_anywhere(options.config)}),
        methods={
            name: StoredMethod(version=m.spec.version, options=m.option_values, inputs=[*m.inputs])
            for name, m in chosen.items()
        },
        members=rows[: len(inside)],
        non_members=rows[len(inside) :],
    )
    folder = output_folder(out, "calibration")
    write_atomically(folder / FILE, calibration.model_dump_json().encode())
    return T2ICalibrationDocument(
        setup=setup,
        calibration=printable(folder),
        counts=T2ICounts(members=len(inside), non_members=len(outside)),
        methods=[
            T2ICalibratedMethod(
                method=name,
                options=method.option_values,
                threshold_non_members=calibration.threshold_size(method),
                fitted_on=calibration.fitted_on(method),
                smallest_fpr=1 / (calibration.threshold_size(method) + 1),
            )
            for name, method in chosen.items()
        ],
        skipped=skipped,
    )


def _from_anywhere(name: str | None) -> str | None:
    """A path made absolute. A hub id stays as it is."""
    return printable(Path(name).absolute()) if name and Path(name).exists() else name
