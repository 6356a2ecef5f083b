"""The settings and versions that a report states. Neither gives the seed or a folder away."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from cia_cli.base.version import __version__
from cia_cli.schema.profile import CODE_KEYS, training_settings
from cia_cli.sources.remembered import has_own_rows
from cia_cli.sources.run_case import RunCase

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "opacus")


def settings(case: RunCase) -> dict[str, Any]:
    profile, shown = case.profile, training_settings(case.profile)
    # With the seed and the data, anyone could work out who the members are.
    del shown["seed"]
    if profile.federation.partition != "dirichlet":
        del shown["federation.alpha"]
    if profile.federation.protocol == "sgd":
        del shown["training.local_epochs"]
    if recording := case.run.manifest.recording:
        said = ("task", "data.", "model.", *(("training.",) if case.recipe.declared else ()))
        own = {key: value for key, value in shown.items() if key.startswith(said)}
        shown = {"recorded from": recording.source, **own, "data.source": None}
    if not recording or recording.view != "model":
        shown["federation.clients"] = len(case.truth.clients) or None
        shown["federation.rounds"] = case.run.last_round
    if case.dataset.notes:
        shown["columns"] = " ".join(case.dataset.notes)
    if "weights" not in case.offers:
        shown |= {"model.name": None, **{f"predictions.{k}": v for k, v in profile.predictions}}
        return {key: value for key, value in shown.items() if value is not None}
    shown |= {"model.name": case.architecture.name, "model.saved": None, "model.lost_base": None}
    if style := shown.pop("data.format", None):
        shown |= {f"data.format.{key}": value for key, value in style.items()}
    shown |= {f"records.{key}": value for key, value in profile.records if key != "unknown"}
    if has_own_rows(case.run, profile):
        shown["data.preprocess"] = None
    shown["records.canaries"] = profile.records.canaries and Path(profile.records.canaries).name
    return {
        key: Path(value).name if key in (*CODE_KEYS, "model.base") else value
        for key, value in shown.items()
        if value is not None and not key.startswith("defence.")
    }


def versions(case: RunCase) -> dict[str, str]:
    manifest = case.run.manifest
    made_with = ", ".join(f"{name} {manifest.libraries[name]}" for name in ("cia", "torch"))
    made = {"recorded with": made_with}
    if manifest.simulation:
        made = {"trained with": made_with, "trained on": manifest.simulation.hardware}
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"cia": __version__, **libraries, "audited on": case.runtime.description, **made}
