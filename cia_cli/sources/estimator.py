"""A fitted scikit-learn model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.progress import Listener
from cia_cli.sources.run_case import RunCase


def open_estimator(
    estimator: Any,
    members: Any,
    non_members: Any,
    out: str | Path | None,
    settings: Mapping[str, Any],
    listener: Listener,
) -> RunCase:
    raise NotImplementedError
