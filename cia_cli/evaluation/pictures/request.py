"""What a text-to-image command was asked to run, checked before any model loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import Field

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.settings import Options, RuntimeOptions, overridden, validated
from cia_cli.diffusion import DEFAULT_MODEL
from cia_cli.diffusion.options import EmbedderName, PipelineOptions, read_hints
from cia_cli.schema.documents.t2i import T2ISkipped
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import T2IAttack


class PictureSettings(Options):
    seed: int = Field(0, ge=0)
    model: PipelineOptions = PipelineOptions()
    runtime: RuntimeOptions = RuntimeOptions()
    t2i: dict[str, dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    spec: T2IAttack
    options: Options
    inputs: tuple[str, ...] = ()
    """Those of `spec.builds_on` that it is given."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def option_values(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json")


@dataclass(frozen=True)
class Request:
    model: str
    lora: str | None
    embedder: EmbedderName
    settings: PictureSettings

    @classmethod
    def create(
        cls,
        model: str | Path | None,
        lora: str | Path | None,
        embedder: str | None,
        overrides: Mapping[str, Any],
        base: Mapping[str, Any] | None = None,
    ) -> "Request":
        model = DEFAULT_MODEL if model is None else str(model)
        embedder = embedder or read_hints(model).embedder
        if embedder not in get_args(EmbedderName):
            raise unknown_name("embedder", embedder, get_args(EmbedderName))
        settings = validated(PictureSettings, overridden(base or {}, overrides))
        lora = None if lora is None else str(lora)
        request = cls(model, lora, cast(EmbedderName, embedder), settings)
        for key in overrides:
            if key.startswith("t2i."):
                request.method(key.split(".")[1])
        return request

    def method(self, name: str, inputs: Sequence[str] = ()) -> Method:
        spec = installed().find(T2IAttack, name)
        return Method(spec, spec.parse_options(self.settings.t2i.get(name, {})), tuple(inputs))


def choose_methods(
    request: Request, names: Sequence[str], takes_text: bool, captioned: bool, can_fit: bool
) -> tuple[dict[str, Method], list[T2ISkipped]]:
    """The named methods after those they build on; with no names, all that apply."""
    chosen: dict[str, Method] = {}
    skipped: dict[str, str] = {}

    def obstacle(spec: T2IAttack) -> str | None:
        if spec.needs_text and not takes_text:
            return "it needs a model that takes a prompt"
        if spec.needs_members and not can_fit:
            return "it needs a calibration with at least 2 members and 6 non-members"
        if spec.captions == "required" and not captioned and spec.name not in names:
            return "some pictures have no caption; name it with --method to have BLIP write them"
        return None

    def add(name: str) -> bool:
        spec = request.method(name).spec
        if reason := obstacle(spec):
            skipped[name] = reason
        elif name not in chosen:
            chosen[name] = request.method(name, [other for other in spec.builds_on if add(other)])
        return name in chosen

    everything = installed().of_kind(T2IAttack)
    for name in names or everything:
        if not add(name) and names:
            usable = ", ".join(other for other, spec in everything.items() if not obstacle(spec))
            raise InputError(
                f"Cannot run {name}: {skipped[name]}.", f"With --method, choose from: {usable}."
            )
    return chosen, [T2ISkipped(name=name, reason=reason) for name, reason in skipped.items()]
