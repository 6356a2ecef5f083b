"""A profile: every setting of a simulated federation and of the attacks on it."""

import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, WrapValidator

from cia_cli.errors import InputError, unknown_name
from cia_cli.files import user_path
from cia_cli.hookspecs import ChainAttack, Defence, MembershipAttack, SourceAttack, Spec
from cia_cli.registry import installed
from cia_cli.settings import Options, RuntimeOptions, overridden, validated

DEFAULT_PROFILE = "digits"
TRAINING_KEYS = ("seed", "data", "split", "model", "federation", "training", "defence", "storage")
"""What decides the content of a run. The other keys can change after training."""


def _expecting(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: Any, info: ValidationInfo) -> object:
        try:
            return handler(value)
        except ValueError as error:
            raise ValueError(f"It must be {description}") from error

    return WrapValidator(validate)


Amount = Annotated[
    Annotated[int, Field(ge=1, strict=True)] | Annotated[float, Field(gt=0, lt=1)],
    _expecting("a whole number of records, or a share between 0 and 1"),
]
Kept = Annotated[
    Literal["all"] | Annotated[int, Field(ge=1)], _expecting("'all' or a whole number above 0")
]
PluginOptions = dict[str, dict[str, Any]]


class DataOptions(Options, coerce_numbers_to_str=True):
    source: str = "digits"
    label: str = "label"
    client_column: str | None = None


class SplitOptions(Options):
    members: Amount = 0.2
    test: Amount = 0.25


class ModelOptions(Options):
    name: str = "auto"


class FederationOptions(Options):
    clients: int = Field(10, ge=1)
    partition: Literal["dirichlet", "iid", "column"] = "dirichlet"
    alpha: float = Field(100, gt=0)
    fraction: float = Field(1, gt=0, le=1)
    rounds: int = Field(20, ge=1, le=100_000)


class TrainingOptions(Options):
    local_epochs: int = Field(5, ge=1)
    batch_size: int = Field(64, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)


class StorageOptions(Options):
    keep_updates: Kept = "all"


class AttackOptions(Options, coerce_numbers_to_str=True):
    seed: int = 0
    participant: str | None = None


class ShadowOptions(Options):
    count: int | None = Field(None, ge=1)


class SweepOptions(Options):
    seeds: list[int] = Field(default_factory=list)
    only: list[str] = Field(default_factory=list)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)


class Profile(Options):
    description: str = ""
    seed: int = 0
    data: DataOptions = DataOptions()
    split: SplitOptions = SplitOptions()
    model: ModelOptions = ModelOptions()
    federation: FederationOptions = FederationOptions()
    training: TrainingOptions = TrainingOptions()
    defence: PluginOptions = Field(default_factory=dict)
    """Each table switches one on. They act in this order."""
    storage: StorageOptions = StorageOptions()
    runtime: RuntimeOptions = RuntimeOptions()
    attack: AttackOptions = AttackOptions()
    shadows: ShadowOptions = ShadowOptions()
    membership: PluginOptions = Field(default_factory=dict)
    source: PluginOptions = Field(default_factory=dict)
    chain: PluginOptions = Field(default_factory=dict)
    sweep: SweepOptions = Field(SweepOptions(), exclude=True)
    """Only `cia sweep` reads it, and no run stores it."""


def shipped_profiles() -> dict[str, Path]:
    folder = Path(str(resources.files("cia_profiles")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def load_profile(name: str | Path, overrides: Mapping[str, Any]) -> Profile:
    """Reads a shipped profile by name, or a TOML file, and sets the dotted `overrides`."""
    path = shipped_profiles().get(str(name), user_path(name))
    if not path.is_file():
        error = unknown_name("profile", str(name), shipped_profiles())
        raise InputError(error.cause, f"{error.remedy} Or give the path of a TOML file.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"The profile {path} is not TOML in UTF-8: {error}.",
            "Correct it, or start from a copy: cia profiles digits > mine.toml",
        ) from error
    profile = validated(Profile, overridden(tables, overrides))
    _check_plugin_options(profile)
    return profile


def amended(profile: Profile, overrides: Mapping[str, Any]) -> Profile:
    """A run's stored profile with `overrides` set.

    Only the overrides are checked against the plugins: a run must open after a plugin that
    its profile mentions has been uninstalled.
    """
    result = validated(Profile, overridden(profile.model_dump(), overrides))
    mentioned = overridden({}, overrides)
    _check_plugin_options(result, only=mentioned)
    return result


def is_training_key(key: str) -> bool:
    return key.split(".")[0] in TRAINING_KEYS


def training_settings(profile: Profile) -> dict[str, Any]:
    """The settings that decide the content of a run, by dotted key."""
    settings: dict[str, Any] = {}
    for name, section in profile.model_dump(include=set(TRAINING_KEYS)).items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    return settings


def options_for(spec: Spec, profile: Profile) -> Options:
    return spec.parse_options(getattr(profile, spec.kind).get(spec.name, {}))


def _check_plugin_options(profile: Profile, only: Mapping[str, Any] | None = None) -> None:
    for kind in (MembershipAttack, SourceAttack, ChainAttack, Defence):
        for name in getattr(profile, kind.kind) if only is None else only.get(kind.kind, ()):
            options_for(installed().find(kind, name), profile)
