"""`--weights`: a finished model, as a run of one round in which nobody took part."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cia_cli.base.files import user_path
from cia_cli.core.stream import Loader, Round, held
from cia_cli.recording.weights import read_weights
from cia_cli.runs.catalogue import reserve_run_folder
from cia_cli.runs.writer import create_run, new_manifest
from cia_cli.schema.manifest import Recording


@contextmanager
def run_of_weights(file: str | Path, out: str | Path | None) -> Iterator[Path]:
    """The folder is removed if the block fails, so that the command can be repeated."""
    path = user_path(file)
    model = held(read_weights(path))
    recording = Recording(source=f"the weights in {path.name}", view="model")
    with run_of_model(model, recording, path, out) as folder:
        yield folder


@contextmanager
def run_of_model(
    model: Loader, recording: Recording, path: Path, out: str | Path | None
) -> Iterator[Path]:
    """The same, for a `model` that came from `path` in any way."""
    folder = reserve_run_folder(str(path)) if out is None else user_path(out)
    manifest = new_manifest(recording=recording)
    with create_run(folder, manifest) as writer:
        writer.append(Round(1, model, model, (), ()), None, ())
        writer.finish()
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
