"""Gets the run for a participant's attack: the one named, or a new one that it listens to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.attacks.target import Target
from cia_cli.eavesdropping.eavesdropper import Report, listening
from cia_cli.eavesdropping.seat import Listening
from cia_cli.federation.train import train_watched
from cia_cli.progress import Listener, Partial, silent
from cia_cli.runs.catalogue import find_run, require_run_or_training
from cia_cli.runs.manifest import MANIFEST


def staged(
    spec: Listening,
    run: str | Path | None,
    profile: str | Path | None,
    settings: Mapping[str, Any],
    out: str | Path | None,
    resume: bool,
    progress: Listener,
    report: Report,
) -> Target:
    """The default profile bears the name of the attack's kind."""
    require_run_or_training(run, profile, out, resume)
    if run is not None:
        return Target.open(run, None, settings, progress).facing(spec.view)
    goes_on = resume and (out is None or (find_run(out, silent) / MANIFEST).exists())
    name = profile or (None if goes_on else spec.kind)
    watch = listening([spec], report)
    run = train_watched(name, settings, out, resume, without_rounds(progress), watch).run
    return Target.after_training(run, name, settings, progress).facing(spec.view)


def without_rounds(progress: Listener) -> Listener:
    """Holds back the training's own table, which the attack's replaces."""
    return lambda event: None if isinstance(event, Partial) else progress(event)
