"""`--weights`: a finished model, as a run of one round in which nobody took part."""

from pathlib import Path

from cia_cli.base.files import user_path
from cia_cli.core.stream import Loader, Round, held
from cia_cli.recording.weights import read_weights
from cia_cli.runs.catalogue import reserve_run_folder
from cia_cli.runs.writer import create_run, new_manifest
from cia_cli.schema.manifest import Recording


def run_of_weights(file: str | Path, out: str | Path | None) -> Path:
    path = user_path(file)
    recording = Recording(source=f"the weights in {path.name}", view="model")
    return run_of_model(held(read_weights(path)), recording, path, out)


def run_of_model(model: Loader, recording: Recording, path: Path, out: str | Path | None) -> Path:
    """Writes the run of a `model` that came from `path` in any way, and gives its folder."""
    folder = reserve_run_folder(str(path)) if out is None else user_path(out)
    with create_run(folder, new_manifest(recording=recording)) as writer:
        writer.append(Round(1, model, model, (), ()), None, ())
        writer.finish()
    return folder
