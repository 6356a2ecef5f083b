"""Finished models as a run, with a round for each, in which nobody took part."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from cia_cli.base.files import user_path
from cia_cli.core.stream import Loader, Round, held
from cia_cli.runs.catalogue import reserve_run_folder
from cia_cli.runs.writer import create_run, new_manifest
from cia_cli.schema.manifest import Recording


def run_of_models(
    models: Sequence[Loader], recording: Recording, path: Path, out: str | Path | None
) -> Path:
    """Writes the run of `models` that came from `path` in any way, and gives its folder."""
    start = models[0]()
    folder = reserve_run_folder(str(path)) if out is None else user_path(out)
    with create_run(folder, new_manifest(recording=recording)) as writer:
        try:
            for number, load in enumerate(models, 1):
                result = load() if number > 1 else start
                writer.append(Round(number, held(start), held(result), (), ()), None, ())
                start = result
        except BaseException:
            shutil.rmtree(folder)
            raise
        writer.finish()
    return folder


def run_of_model(model: Loader, recording: Recording, path: Path, out: str | Path | None) -> Path:
    return run_of_models([model], recording, path, out)
