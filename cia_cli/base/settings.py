"""Validated settings, and the `--set section.key=value` overrides of them."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cia_cli.base.errors import InputError, unknown_name


class Options(BaseModel):
    """The base of every profile section and of every plugin's options."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def added(default: Any, **limits: Any) -> Any:
    """A field that is left out of dumps at its default, so that older hashes and caches hold."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


class RuntimeOptions(Options):
    device: Literal["auto", "cpu"] = Field("auto", description="auto takes a GPU if there is one")
    memory_gb: float | None = added(None, gt=0, description="on the device; most of what is free")
    batch_size: int | None = Field(None, ge=1, description="the most records scored at once")
    trainer: Literal["auto", "plain", "stacked"] = Field("auto", description="auto stacks on a GPU")
    stack: int = Field(100, ge=1, description="the most models that are stacked at once")
    workers: int | None = Field(None, ge=0, description="one-thread processes on a CPU; 0: none")
    bfloat16: bool = Field(False, description="train with it, which moves the figures a little")


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `a.b=value` strings into {"a.b": value}. A value that is not TOML is text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(
                f"--set '{assignment}' is not an assignment.",
                "Write it as --set section.key=value.",
            )
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return overrides


def overridden(tables: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested `tables` with each dotted key set to its value. Tables are merged."""
    result = copy.deepcopy(dict(tables))
    for key, value in overrides.items():
        *sections, last = key.split(".")
        table = result
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(
                    f"Cannot set '{key}': '{section}' is a value, not a section.",
                    "Leave out what follows it.",
                )
        both_tables = isinstance(value, dict) and isinstance(table.get(last), dict)
        table[last] = overridden(table[last], value) if both_tables else copy.deepcopy(value)
    return result


def dotted(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables by dotted key. An empty table is a value."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": each for inner, each in dotted(value).items()}
        else:
            flat[key] = value
    return flat


def validated(model: type[OptionsT], values: Mapping[str, Any], prefix: str = "") -> OptionsT:
    """Builds `model` from `values`, or says which key is wrong. `prefix` leads the key's name."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    section: type[BaseModel] = model
    for part in map(str, problem["loc"]):
        if (field := section.model_fields.get(part)) is None:
            raise unknown_name("key", prefix + part, (prefix + key for key in section.model_fields))
        prefix += f"{part}."
        if not (isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)):
            break
        section = field.annotation
    key = prefix.rstrip(".")
    if problem["type"] == "missing":
        raise InputError(f"'{key}' is not set.", f"Give it with --set {key}=VALUE.")
    reason = problem["msg"].removeprefix("Value error, ")
    raise InputError(f"'{key}' cannot be {problem['input']!r}.", f"{reason}.")
