"""`--weights`: a finished model, as a run of one round in which nobody took part."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path
from cia_cli.core.stream import Loader, Round, held
from cia_cli.core.weights import Weights
from cia_cli.models.finished import weights_in
from cia_cli.recording.tensors import as_weights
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


def read_weights(path: Path) -> Weights:
    if path.is_dir():
        return weights_in(path)
    if not path.is_file():
        raise InputError(f"There is no file of weights {path}.", "Check the path.")
    try:
        if path.suffix.lower() != ".npz":
            return safetensors.torch.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return as_weights({name.removeprefix("arr_"): arrays[name] for name in arrays.files})
    except (safetensors.SafetensorError, zipfile.BadZipFile, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a whole safetensors or .npz file. What torch.save writes is a pickle, "
            "which can run code, so it is never opened.",
            "Save the weights with safetensors.torch.save_model(model, 'model.safetensors').",
        ) from error
