"""A profile: every setting of a simulated federation and of the attacks on it."""

import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapValidator, field_validator

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.files import user_path
from cia_cli.base.references import is_on_hub, is_reference, named_by_user
from cia_cli.base.settings import Options, RuntimeOptions, added, dotted, overridden, validated
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import BUILT_IN_SPECS, Spec

DEFAULT_PROFILE = "digits"
MAX_ROUNDS = 100_000
TRAINING_KEYS = (
    *("seed", "task", "data", "split", "model", "federation"),
    *("training", "scenario", "defence", "storage", "canaries", "repeat"),
)
"""What decides the content of a run. Other keys, and `CACHE_KEY`, can change after training."""
CACHE_KEY = "storage.cache_gb"
_MAIN_KEYS = (
    *("seed", "data.source", "data.label", "data.client_column", "split.", "model.name"),
    *("federation.clients", "federation.partition", "federation.alpha", "federation.fraction"),
    *("federation.rounds", "training.", "defence.", "storage.keep_updates"),
)
"""Listed even at their defaults. A sweep names its runs by that list, so it must never grow."""
CODE_KEYS = (
    *("model.name", "data.source", "data.preprocess", "task", "training.augment"),
    *("records.members", "records.non_members", "records.unknown", "data.non_members"),
)


def _expecting(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValueError as error:
            raise ValueError(f"It must be {description}") from error

    return WrapValidator(validate)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Amount = Annotated[
    Annotated[int, Field(ge=1, strict=True)] | Annotated[float, Field(gt=0, lt=1)],
    _expecting("a whole number of records, or a share between 0 and 1"),
]
Kept = Annotated[
    Literal["all"] | Annotated[int, Field(ge=1)], _expecting("'all' or a whole number above 0")
]
KeptRounds = Annotated[
    Literal["auto", "all"] | Annotated[int, Field(ge=1)],
    _expecting("'auto', 'all' or a whole number above 0"),
]
PluginOptions = dict[str, dict[str, Any]]


class TextFormat(Options):
    """How a trainer made tokens of a record. What is left at None is found out."""

    layout: Literal["template", "joined", "spaced", "lines", "paragraphs", "alpaca"] | None = None
    """How turns, or a prompt and its answer, become one text."""
    loss: Literal["all", "answers"] | None = None
    start: bool | None = None
    """Whether the start token is put in front."""
    end: bool | None = None
    """Whether the end token is appended. A chat template writes its own."""


class PictureTransform(Options):
    """How timm resizes, crops and normalises a picture, in the words of its pretrained config."""

    input_size: tuple[int, int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = Field(gt=0)
    crop_mode: str


class DataOptions(Options, coerce_numbers_to_str=True):
    source: str = "digits"
    non_members: str | None = added(None)
    """With these, all of `source` trains, and both are read as --members and --non-members are."""
    label: str = "label"
    client_column: str | None = None
    group_column: str | None = None
    """None looks for a column that repeats as an identifier does, and "" takes none."""
    inputs: list[str] = Field(default_factory=list)
    classes: list[str] = Field(default_factory=list)
    preprocess: str | None = None
    size: int | None = Field(None, ge=1, le=4096)
    property: str | None = None
    vocabulary: int = Field(5000, ge=1, le=1_000_000)
    max_words: int = Field(100, ge=1, le=10_000)
    remove_words: list[str] = Field(default_factory=list)
    drop_repeats: bool = False
    encoding: Literal[1, 2, 3] = 3
    """Stored runs keep the rules that read their table. 2 added dates, units, numeric identifiers
    and gaps in labels. 3 added groups by default, and the century of a two-digit year."""
    answer: str | None = added(None)
    """For a language model: the column that is learnt, with the inputs as its prompt."""
    max_tokens: int = added(256, ge=4, le=32_768)
    format: TextFormat | None = added(None)
    """None is how cia itself trains. Otherwise texts are read as typed, and cut at their end."""
    transform: PictureTransform | None = added(None)
    """For the picture files of a model from timm. --weights sets it."""
    secret: str | None = added(None)
    """For a language model: the canaries' pattern, in which # is a digit and * a letter."""

    @field_validator("label", mode="before")
    @classmethod
    def _joined(cls, label: object) -> object:
        return ",".join(map(str, label)) if isinstance(label, list) else label


class SplitOptions(Options):
    members: Amount = 0.2
    test: Amount = 0.25
    most: int | None = added(None, ge=1)
    """Of larger data, only a sample of this many rows is split."""


class Lora(Options):
    """As peft's `LoraConfig` has them."""

    rank: int = Field(ge=1, le=1024)
    alpha: float | None = Field(None, gt=0)
    """None is twice the rank."""
    dropout: float = Field(0, ge=0, lt=1)
    targets: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """The layers that get an adapter. None given: peft's choice, or else every dense layer."""
    also_train: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Layers that train whole, besides a classifier's head."""
    rslora: bool = False
    dora: bool = False


class ModelOptions(Options):
    name: str = "auto"
    output: Literal["logits", "probabilities"] = "logits"
    lora: Lora | None = added(None)
    base: str | None = added(None)
    """What the training begins from. It also gives the tensors that a recording lacks."""
    saved: str | None = added(None)
    """The folder from save_pretrained that describes the model. --weights sets it."""
    lost_base: str | None = added(None)
    """A base that the model names, and that could not be loaded. --weights sets it."""


class FederationOptions(Options):
    protocol: Literal["fedavg", "sgd", "central"] = "fedavg"
    """Under `central`, one party trains on all the members, and shows only the final model."""
    clients: int = Field(10, ge=1)
    partition: Literal["dirichlet", "iid", "column"] = "dirichlet"
    alpha: float = Field(100, gt=0)
    fraction: float = Field(1, gt=0, le=1)
    rounds: int = Field(20, ge=1, le=MAX_ROUNDS)
    epochs: int | None = Field(None, ge=1)


class TrainingOptions(Options):
    local_epochs: int = Field(5, ge=1)
    batch_size: int = Field(64, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    optimiser: Literal["sgd", "adam", "adamw"] = added("sgd")
    weight_decay: float | None = added(None, ge=0)
    """The optimiser's own. None is torch's default: 0.01 for AdamW, and otherwise 0."""
    schedule: Literal["constant", "cosine"] = added("constant")
    augment: str = added("none")
    proximal: float = added(0, ge=0)
    train_only: Annotated[list[str], BeforeValidator(_listed)] = added([])

    @field_validator("augment")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ("none", "flip", "crop-flip") and not is_reference(name):
            raise ValueError("It must be none, flip, crop-flip or path.py:name")
        return name


class ScenarioOptions(Options):
    """When the target's batches have the property, and what the attacker does about it."""

    share: float = Field(0.5, ge=0, le=1)
    present: list[tuple[int, int]] = Field(default_factory=list)
    fraction: float = Field(1, gt=0, le=1)
    records: int = Field(64, ge=1)
    match_labels: bool = False
    shuffle: bool = False
    active: float = Field(0, ge=0, le=1)

    @field_validator("present")
    @classmethod
    def _in_order(cls, stretches: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if any(first > last for first, last in stretches):
            raise ValueError("A stretch must give its first round and then its last")
        return stretches


class StorageOptions(Options):
    keep_updates: Kept = "all"
    keep_rounds: KeptRounds = "auto"
    cache_gb: float = added(1.0, ge=0)
    """The most that the run's cache keeps for later commands."""


class RecordsOptions(Options, coerce_numbers_to_str=True):
    """The user's own records, in place of those that the run was split into."""

    members: str | None = None
    non_members: str | None = None
    unknown: str | None = None
    canaries: str | None = added(None)
    """A folder from `cia canaries`."""
    site: str | None = None
    accuracy: float | None = Field(None, le=1)


class PredictionsOptions(Options):
    member: str = "member"
    """The column that says whether a record trained the model."""
    exact: bool = False
    """Whether the outputs are as fine as the model's own, so that their ties hide nothing."""


class AttackOptions(Options, coerce_numbers_to_str=True):
    seed: int = 0
    participant: str | None = None
    warm_up: int | None = Field(None, ge=0)
    sensitive: Annotated[list[str], BeforeValidator(_listed)] = added([])
    """The columns that an audit tries to infer."""
    decoys: int = added(255, ge=15, le=100_000)
    """The other strings of the pattern, among which a secret is ranked."""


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
    seeded_noise: bool = added(False)
    """Whether the defences draw from `seed` too, and not from a secret. Giving a seed sets it."""
    repeat: int = added(0, ge=0)
    """Another number gives another first model and other batches, on the same split."""
    searched: bool = added(False)
    """Whether `cia protect` chose these settings by trials on the same data."""
    task: str | None = added(None)
    """None is classification, with a check that the labels look like classes."""
    data: DataOptions = DataOptions()
    split: SplitOptions = SplitOptions()
    model: ModelOptions = ModelOptions()
    federation: FederationOptions = FederationOptions()
    training: TrainingOptions = TrainingOptions()
    scenario: ScenarioOptions = ScenarioOptions()
    defence: PluginOptions = Field(default_factory=dict)
    """Each table switches one on. They act in this order."""
    storage: StorageOptions = StorageOptions()
    canaries: int = added(0, ge=0)
    """How many mislabelled records enter the training by a coin flip each."""
    records: RecordsOptions = RecordsOptions()
    predictions: PredictionsOptions = added(PredictionsOptions())
    runtime: RuntimeOptions = RuntimeOptions()
    attack: AttackOptions = AttackOptions()
    shadows: ShadowOptions = ShadowOptions()
    membership: PluginOptions = Field(default_factory=dict)
    source: PluginOptions = Field(default_factory=dict)
    chain: PluginOptions = Field(default_factory=dict)
    embedding: PluginOptions = Field(default_factory=dict)
    property: PluginOptions = Field(default_factory=dict)
    reconstruction: PluginOptions = added({})
    custom: PluginOptions = added({})
    sweep: SweepOptions = Field(SweepOptions(), exclude=True)
    """Only `cia sweep` reads it, and no run stores it."""


def _as_stored(tables: Any) -> Any:
    """What was stored before there was a choice has the first encoding."""
    if isinstance(tables, dict) and isinstance(data := tables.get("data", {}), dict):
        return tables | {"data": {"encoding": 1} | data}
    return tables


StoredProfile = Annotated[Profile, BeforeValidator(_as_stored)]


def shipped_profiles() -> dict[str, Path]:
    folder = Path(str(resources.files("cia_profiles")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def default_profile(overrides: Mapping[str, Any]) -> str:
    """What suits the digits would wreck a pretrained model, and take days."""
    given = dotted(overridden({}, overrides))
    if not is_on_hub(str(given.get("model.name"))):
        return DEFAULT_PROFILE
    return "lora" if "model.lora.rank" in given else "fine-tune"


def load_profile(name: str | Path | Profile, overrides: Mapping[str, Any]) -> Profile:
    """Reads a shipped profile by name, or a TOML file, and sets the dotted `overrides`."""
    if "federation.rounds" in overrides:
        overrides = {"federation.epochs": None, **overrides}
    if isinstance(name, Profile):
        return amended(name, overrides)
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
    tables = _with_seeded_noise(overridden(tables, overrides))
    profile = validated(Profile, overridden(tables, _code_named_in(tables)))
    _check_plugin_options(profile)
    return profile


def amended(profile: Profile, overrides: Mapping[str, Any]) -> Profile:
    """A run's stored profile with `overrides` set.

    Only the overrides are checked against the plugins: a run must open after a plugin that
    its profile mentions has been uninstalled.
    """
    mentioned = overridden({}, overrides)
    overrides = _with_seeded_noise({**overrides, **_code_named_in(mentioned)})
    result = validated(Profile, overridden(profile.model_dump(), overrides))
    _check_plugin_options(result, only=mentioned)
    return result


def with_data(profile: Profile, **changed: object) -> Profile:
    return profile.model_copy(update={"data": profile.data.model_copy(update=changed)})


def encoded_like(stored: Profile, profile: Profile) -> Profile:
    """With the encoding that was `stored`, unless the `profile` asks for an earlier one."""
    return with_data(profile, encoding=min(stored.data.encoding, profile.data.encoding))


def is_training_key(key: str) -> bool:
    return key.split(".")[0] in TRAINING_KEYS and key != CACHE_KEY


def cache_gb_given(settings: Mapping[str, Any], profile: Profile | None = None) -> float | None:
    """None if neither sets it. A run then keeps the limit that it has."""
    given = {key: value for key, value in dotted(settings).items() if key == CACHE_KEY}
    storage = amended(Profile(), given).storage if given else (profile or Profile()).storage
    return storage.cache_gb if "cache_gb" in storage.model_fields_set else None


def movable_keys(stored: Profile) -> set[str]:
    """The training keys that say where something is. What they lead to is checked instead."""
    given = _by_key(stored)
    named = {key: given.get(key) or "" for key in CODE_KEYS}
    return {"data.source", *(k for k, v in named.items() if is_reference(v) or is_on_hub(v))}


def training_settings(profile: Profile) -> dict[str, Any]:
    """The settings that decide the content of a run, by dotted key."""
    given, defaults = _by_key(profile), _by_key(Profile(task="classification"))
    shown = (key for key in given if key.startswith(_MAIN_KEYS) or given[key] != defaults.get(key))
    return {key: given[key] for key in shown}


def setting(profile: Profile, key: str) -> Any:
    """The value of a dotted key, also at its default. None if there is no such key."""
    value: Any = profile
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else getattr(value, part, None)
    return value or "classification" if key == "task" else value


def options_for(spec: Spec, profile: Profile) -> Options:
    return spec.parse_options(getattr(profile, spec.section()).get(spec.name, {}))


def _by_key(profile: Profile) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, section in profile.model_dump(include=set(TRAINING_KEYS)).items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    return {key: value for key, value in settings.items() if is_training_key(key)}


def _with_seeded_noise(given: dict[str, Any]) -> dict[str, Any]:
    """A user who gives a seed wants a run that can be repeated. No shipped profile gives one."""
    return {"seeded_noise": True} | given if "seed" in given else given


def _code_named_in(tables: Mapping[str, Any]) -> dict[str, str]:
    """The references among the user's own settings, which may therefore be imported."""
    given = dotted(tables)
    return {key: named_by_user(given[key]) for key in CODE_KEYS if isinstance(given.get(key), str)}


def _check_plugin_options(profile: Profile, only: Mapping[str, Any] | None = None) -> None:
    for section in Profile.model_fields.keys() & {"custom", *(k.kind for k in BUILT_IN_SPECS)}:
        for name in getattr(profile, section) if only is None else only.get(section, ()):
            options_for(installed().in_section(section, name), profile)
