"""`cia audit`: trains or takes a run, attacks it, judges it and writes the report."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cia_cli import __version__
from cia_cli.attacks.target import Target
from cia_cli.auditing.battery import Choice
from cia_cli.auditing.examination import examine
from cia_cli.auditing.gate import Limit
from cia_cli.auditing.stored import REPORT, store_audit
from cia_cli.documents.audit import AuditDocument
from cia_cli.errors import GateError, InputError
from cia_cli.federation.train import train
from cia_cli.profile import is_training_key, load_profile, training_settings
from cia_cli.progress import Listener, silent
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import MANIFEST

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "opacus")


def audit(
    run: str | Path | None = None,
    *,
    profile: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    fail_above: Mapping[str, float] | None = None,
    progress: Listener = silent,
) -> AuditDocument:
    """Audits `run`, or one that it trains as `train` does. `gate` has the limits' outcomes.

    With a `run`, the setting data.source says where its data has moved to.
    """
    settings = dict(settings or {})
    choice, limits = Choice.named(only, skip), Limit.all_of(fail_above or {})
    if run is not None and (profile or out or resume):
        raise InputError(
            "--profile, --out and --resume are for training, and a run is given.",
            "Leave out either them or the run.",
        )
    if run == "":
        raise InputError("The run's name is empty.", "Name one; `cia runs` lists them.")
    data, whole = settings.get("data.source"), None
    if run is None:
        if limits and not _is_named(profile or data, out, resume):
            raise GateError(
                "--fail-above does not judge a run that was picked by default.",
                "Name the run, or say what to train with --profile or --data.",
            )
        run = train(profile, settings=settings, out=out, resume=resume, progress=progress).run
        # A resumed run stores the attacks' options that it began with.
        whole = load_profile(profile, settings) if profile else None
        settings = {key: value for key, value in settings.items() if not is_training_key(key)}
    settings.pop("data.source", None)
    target = Target.open(run, data, settings, progress, whole)
    findings = examine(target, choice)
    document = AuditDocument(
        **dict(findings),
        run=str(target.run.folder),
        report=str(target.run.folder / REPORT),
        created=datetime.now(UTC),
        gate=[limit.judge(findings) for limit in limits],
        settings=_shown_settings(target),
        versions=_versions(target),
    )
    store_audit(target.run.folder, document)
    return document


def _is_named(what_to_train: object, out: str | Path | None, resume: bool) -> bool:
    if not resume:
        return bool(what_to_train)
    return out is not None and bool(what_to_train or (find_run(out, silent) / MANIFEST).exists())


def _shown_settings(target: Target) -> dict[str, Any]:
    settings = training_settings(target.profile)
    # With the seed and the data, anyone could work out who the members are.
    del settings["seed"]
    settings["data.source"] = Path(settings["data.source"]).name
    settings["federation.clients"] = len(target.truth.clients)
    if settings["federation.partition"] != "dirichlet":
        del settings["federation.alpha"]
    settings["model.name"] = target.run.manifest.architecture.name
    return {k: v for k, v in settings.items() if v is not None and not k.startswith("defence.")}


def _versions(target: Target) -> dict[str, str]:
    manifest = target.run.manifest
    return {
        "cia": __version__,
        **{name: version(name) for name in _LIBRARIES},
        "audited on": target.runtime.description,
        "trained with": ", ".join(
            f"{name} {manifest.libraries[name]}" for name in ("cia", "torch")
        ),
        "trained on": manifest.simulation.hardware,
    }
