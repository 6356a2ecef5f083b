"""`--weights`: a finished model, with the checkpoints that are published beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.files import user_path
from cia_cli.base.progress import Listener
from cia_cli.models.finished import settings_of
from cia_cli.sources.opening import open_new
from cia_cli.sources.run_case import RunCase
from cia_cli.sources.weights import run_of_weights


def open_weights(
    weights: str | Path,
    checkpoints: str | Path | None,
    out: str | Path | None,
    settings: Mapping[str, Any],
    listener: Listener,
) -> RunCase:
    settings = settings_of(saved, settings) if (saved := user_path(weights)).is_dir() else settings
    return open_new(run_of_weights(weights, out), settings, listener)
