"""The settings and versions that a report states. Neither gives the seed or a folder away."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from cia_cli.base.version import __version__
from cia_cli.evaluation.case import Target
from cia_cli.schema.profile import training_settings

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "opacus")
_PATHS = ("data.source", "data.preprocess", "model.name", "records.members", "records.non_members")


def settings(target: Target) -> dict[str, Any]:
    profile, shown = target.profile, training_settings(target.profile)
    # With the seed and the data, anyone could work out who the members are.
    del shown["seed"]
    if profile.federation.partition != "dirichlet":
        del shown["federation.alpha"]
    if profile.federation.protocol == "sgd":
        del shown["training.local_epochs"]
    if recording := target.run.manifest.recording:
        own = {k: v for k, v in shown.items() if k.startswith(("data.", "model."))}
        shown = {"recorded from": recording.source, **own, "data.source": None}
    if not recording or recording.view != "model":
        shown["federation.clients"] = len(target.truth.clients) or None
        shown["federation.rounds"] = target.run.last_round
    if target.dataset.notes:
        shown["columns"] = " ".join(target.dataset.notes)
    shown["model.name"] = target.architecture.name
    shown |= {f"records.{key}": value for key, value in profile.records if key != "unknown"}
    return {
        key: Path(value).name if key in _PATHS else value
        for key, value in shown.items()
        if value is not None and not key.startswith("defence.")
    }


def versions(target: Target) -> dict[str, str]:
    manifest = target.run.manifest
    made_with = ", ".join(f"{name} {manifest.libraries[name]}" for name in ("cia", "torch"))
    made = {"recorded with": made_with}
    if manifest.simulation:
        made = {"trained with": made_with, "trained on": manifest.simulation.hardware}
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"cia": __version__, **libraries, "audited on": target.runtime.description, **made}
