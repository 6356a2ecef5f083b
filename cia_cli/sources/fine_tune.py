"""`--weights`: a finished model, with the checkpoints that are published beside it."""

import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path
from cia_cli.base.hub import ADAPTER, CONFIG
from cia_cli.base.progress import Listener, Note
from cia_cli.models.finished import settings_of
from cia_cli.models.saved import is_adapter, read_weights
from cia_cli.schema.manifest import Recording
from cia_cli.sources.opening import open_new
from cia_cli.sources.published import require_fitting_base
from cia_cli.sources.run_case import RunCase
from cia_cli.sources.weights import run_of_models

# Pickles count too, so that they are refused and not passed over.
_FILES = (".safetensors", ".npz", ".pt", ".pth", ".ckpt")
_IN_A_TRAINERS_FOLDER = re.compile(r"checkpoint-\d+|last-checkpoint")


def open_weights(
    weights: str | Path,
    checkpoints: str | Path | None,
    out: str | Path | None,
    settings: Mapping[str, Any],
    listener: Listener,
) -> RunCase:
    path = user_path(weights)
    earlier = _checkpoints(path, None if checkpoints is None else user_path(checkpoints))
    for each in (each for each in earlier if is_adapter(each) != is_adapter(path)):
        raise InputError(
            f"Of the checkpoint {each} and the release, only one is an adapter.",
            f"Audit the checkpoints apart, with --weights {earlier[-1]} --checkpoints "
            f"{each.parent}. To audit the release, move them out of its folder.",
        )
    said, source = settings_of(path, settings), f"the weights in {path.name}"
    if earlier:
        source += f", with {len(earlier):,} checkpoint(s)"
        listener(Note(f"The audit takes {len(earlier):,} checkpoint(s) as published too."))
    models = [partial(read_weights, each) for each in (*earlier, path)]
    folder = run_of_models(models, Recording(source=source, view="model"), path, out)
    case = open_new(folder, said, listener)
    if case.unfit_base and "model.base" in settings:
        shutil.rmtree(folder)
        require_fitting_base(case)
    return case


def _checkpoints(release: Path, folder: Path | None) -> list[Path]:
    """Those in the `release`'s folder and in the one that is named, in the order of training."""
    inside = release.iterdir() if release.is_dir() else ()
    found = [each for each in inside if _IN_A_TRAINERS_FOLDER.fullmatch(each.name)]
    if folder is not None:
        if not folder.is_dir():
            raise InputError(f"There is no folder of checkpoints {folder}.", "Check the path.")
        named = [folder] if _is_saved(folder) and folder.resolve() != release.resolve() else []
        named = [each for each in folder.iterdir() if _is_saved(each)] or named
        named = named or [each for each in folder.iterdir() if each.suffix in _FILES]
        if not named:
            raise InputError(
                f"{folder} holds no checkpoint.",
                "Give a folder with one folder from save_pretrained, or one file, for each.",
            )
        found += named
    return sorted(
        {each.resolve() for each in found if _is_saved(each) or each.is_file()}, key=_place
    )


def _is_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, ADAPTER))


def _place(checkpoint: Path) -> tuple[bool, list[int], float]:
    """By the numbers in its name, and otherwise last, by its age."""
    numbers = [int(each) for each in re.findall(r"\d+", checkpoint.stem)]
    return not numbers, numbers, checkpoint.stat().st_mtime
