"""`testbed`: trains a small pipeline on some pictures, and writes them out by role."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import Field

from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import derive_seed, digest
from cia_cli.base.progress import Listener, silent
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import Options, RuntimeOptions, overridden, validated
from cia_cli.base.version import __version__
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.hub import quieten_libraries
from cia_cli.diffusion.options import HINTS, Hints
from cia_cli.diffusion.pictures import distinct, find_pictures, printable
from cia_cli.diffusion.places import check_output, output_folder
from cia_cli.diffusion.prompts import TEMPLATE
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.testbed import parts
from cia_cli.diffusion.testbed.parts import NAMES, SIDE
from cia_cli.diffusion.testbed.pictures import TestbedOptions, deal, embedded_pictures, kind_namer
from cia_cli.diffusion.tuning import TuningOptions, fine_tune
from cia_cli.schema.documents.t2i import T2ICounts, T2ITestbedDocument

FORMAT = 1


class TestbedSettings(Options):
    seed: int = Field(0, ge=0)
    testbed: TestbedOptions = TestbedOptions()
    runtime: RuntimeOptions = RuntimeOptions()


def make_testbed(
    images: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: Listener = silent,
) -> T2ITestbedDocument:
    """Trains a Stable Diffusion pipeline that memorises on purpose, with known members.

    With the setting testbed.fine_tune it is a light fine-tune of a base, and copies nothing. With
    testbed.flow it is a flow model, in the classes of Stable Diffusion 3.

    Args:
        images: A folder of pictures. None takes those that come with the package.
        settings: Overrides by dotted key, as --set gives them.
        out: A new folder to write to. None is a numbered one under the runs folder.
        progress: Called with each event of the work. The events are internal.
    """
    started = time.monotonic()
    chosen = validated(TestbedSettings, overridden({}, settings or {}))
    options, runtime = chosen.testbed, Runtime.create(chosen.runtime)
    pictures = embedded_pictures() if images is None else _own_pictures(images, progress)
    roles = deal(len(pictures), options, chosen.seed)
    check_output(out)

    quieten_libraries()
    centred = pictures.to(runtime.device) / 127.5 - 1
    for_vae, unused = roles.pop("autoencoder"), roles.pop("unused")
    # Named in the pictures' own order, so that no name tells a role.
    names = dict(zip(sorted(row for rows in roles.values() for row in rows), NAMES, strict=False))
    members = roles["calibration/members"] + roles["evaluation/members"]
    captions = {row: f"{TEMPLATE} {name}" for row, name in names.items()}
    pixels, texts = centred[members], [captions[row] for row in members]
    if options.fine_tune:
        # Turned and mirrored, so that there are too many for the base to learn by heart.
        turned = torch.cat([centred[for_vae + unused].rot90(n, dims=(2, 3)) for n in range(4)])
        pixels = torch.cat([turned, turned.flip(3)])
        kinds_of = kind_namer(pixels)
        texts, kinds = [f"{TEMPLATE} {kind}" for kind in kinds_of(pixels)], kinds_of(centred)
        captions = {row: f"{TEMPLATE} {kinds[row]} {name}" for row, name in names.items()}
    with runtime.seeded(derive_seed(chosen.seed, "testbed training")):
        family = parts.untrained(options.flow)
        pipeline = family.pipeline.to(runtime.device)
        parts.train_autoencoder(pipeline.vae, centred[for_vae], options.autoencoder_steps, progress)
        parts.train_denoiser(family, pixels, texts, options.steps, progress)

    folder = output_folder(out, "testbed")
    if options.fine_tune:
        _save(family, folder / "base")
        target = Target(family, runtime, 1)
        tuning = TuningOptions(epochs=options.epochs)
        shown = pictures[members] / 255, [captions[row] for row in members]
        for _ in fine_tune(family.denoiser, target, *shown, tuning, chosen.seed, progress):
            pass
    _save(family, folder / "model")
    for role, rows in roles.items():
        write_pictures(folder / role, {names[row]: (pictures[row], captions[row]) for row in rows})
    made = {"format": FORMAT, "cia_version": __version__, "pictures": digest(pictures)}
    made |= chosen.model_dump(exclude={"runtime"})
    write_atomically(folder / "testbed.json", json.dumps(made, indent=2).encode())

    def counts(use: str) -> T2ICounts:
        inside, outside = roles[f"{use}/members"], roles[f"{use}/non-members"]
        return T2ICounts(members=len(inside), non_members=len(outside))

    return T2ITestbedDocument(
        testbed=printable(folder),
        model=printable(folder / "model"),
        base=printable(folder / "base") if options.fine_tune else None,
        options=options.model_dump(),
        calibration=counts("calibration"),
        evaluation=counts("evaluation"),
        seconds=time.monotonic() - started,
    )


def _own_pictures(images: str | Path, progress: Listener) -> torch.Tensor:
    found = distinct(find_pictures([images], progress, caption=""), progress)
    small = ((255 * picture.pixels(SIDE)).round().byte() for picture in found)
    # Pictures that differ can still become the same when they are this small.
    return torch.stack(list({digest(pixels): pixels for pixels in small}.values()))


def _save(family: Family, folder: Path) -> None:
    family.pipeline.save_pretrained(folder)
    hints = Hints(embedder="pixels", guidance=1, prompt_length=family.options.prompt_length)
    (folder / HINTS).write_text(hints.model_dump_json())


def write_pictures(folder: Path, pictures: Mapping[str, tuple[torch.Tensor, str]]) -> None:
    """By name, each with its caption."""
    folder.mkdir(parents=True)
    lines = []
    for name, (pixels, caption) in sorted(pictures.items()):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(folder / f"{name}.png")
        lines.append(json.dumps({"file_name": f"{name}.png", "text": caption}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(lines))
