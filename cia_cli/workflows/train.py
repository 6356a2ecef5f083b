"""`cia fl train`: trains a simulated federation into a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.progress import Listener, silent
from cia_cli.base.references import trusting
from cia_cli.federation.train import train_watched
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.training import TrainingDocument
from cia_cli.schema.profile import cache_gb_given


def train(
    profile: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    trust: bool = False,
    progress: Listener = silent,
) -> TrainingDocument:
    """Trains a simulated federation into a run folder.

    Args:
        profile: A shipped profile's name, or the path of a TOML file, to train by. None is digits.
        settings: Overrides by dotted key, as --set gives them.
        out: The new run's folder. None is a new one under the runs folder.
        resume: Whether to go on with `out`, or with the newest unfinished run.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        train("digits", settings={"federation.clients": 5}).run
    """
    with trusting(trust):
        document = train_watched(profile, settings or {}, out, resume, progress)
    if resume and (cache_gb := cache_gb_given(settings or {})) is not None:
        Run.open(Path(document.run), cache_gb).bound_cache()
    return document
