"""`cia fl train`: trains a simulated federation into a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.progress import Listener, silent
from cia_cli.base.references import trusting
from cia_cli.federation.train import train_watched
from cia_cli.schema.documents.training import TrainingDocument


def train(
    profile: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    trust: bool = False,
    progress: Listener = silent,
) -> TrainingDocument:
    """Trains a federation into a run folder.

    `profile` is a shipped name or a path, and `settings` overrides its dotted keys, such as
    {"federation.clients": 5}. `resume` goes on with `out`, or with the newest unfinished run,
    and `trust` then imports the code that it names.
    """
    with trusting(trust):
        return train_watched(profile, settings or {}, out, resume, progress)
