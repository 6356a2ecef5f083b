"""How a command's options become a call of its workflow, and the result becomes output."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import KW_ONLY, dataclass
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from cia_cli.base.errors import InputError
from cia_cli.display.console import show, tell, warnings
from cia_cli.display.live import watch

if TYPE_CHECKING:
    from cia_cli.schema.documents.base import Document

DocumentT = TypeVar("DocumentT", bound="Document")
Command = Callable[..., None]
Render = Callable[[Any], Any]
REQUIRED = Parameter.empty


@dataclass(frozen=True)
class Flag:
    key: str | None
    """Its setting. None: it is an argument of the workflow."""
    spelling: str
    """As in the help: `--clients N`."""
    help: str
    type: Any = str
    option: Callable[..., Any] = Option
    _: KW_ONLY
    default: Any = None
    """`REQUIRED` for an option that must be given."""
    shown: str | None = None
    """What the help gives as the default, in place of its value."""
    name: str | None = None
    """The workflow's parameter, if the flag is not named after it."""

    @property
    def parameter(self) -> Parameter:
        flag, _, metavar = self.spelling.partition(" ")
        shown = {"show_default": self.shown} if self.shown else {}
        option = self.option(flag, metavar=metavar or None, help=self.help, **shown)
        kind, default = (bool, False) if self.type is bool else (self.type | None, None)
        name = self.name or flag.partition("/")[0].strip("-").replace("-", "_")
        default, annotation = self.default or default, Annotated[kind, option]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def load_plugins(paths: list[str] | None) -> None:
    if paths:
        from cia_cli.schema.registry import load_plugin

        with redirect_stdout(sys.stderr):
            tell(*warnings([load_plugin(path) for path in paths][-1]))


argument = partial(Flag, None)
"""Makes a flag whose value goes to the workflow as an argument, and not as a setting."""

_loading = partial(Option, callback=load_plugins)
PLUGIN = argument("--plugin FILE.py", "Load a plugin. Repeatable.", list[str], _loading)
_SET = argument("--set KEY=VALUE", "Override a setting or a plugin's option.", list[str])
_JSON = argument("--json", "Print one JSON document on stdout.", bool, name="as_json")


@dataclass(frozen=True)
class Invocation:
    arguments: dict[str, Any]
    """The options, under the names of the workflow's parameters. None leaves one out."""
    as_json: bool

    def __call__(
        self, workflow: Callable[..., DocumentT], result: Render, *live: Render, **changed: Any
    ) -> DocumentT:
        """`result` draws the document. `live` draws partial ones on a terminal, and in a pipe."""
        arguments = {k: v for k, v in (self.arguments | changed).items() if v is not None}
        with watch(*live) as progress:
            document = workflow(**arguments, progress=progress)
        self.emit(document, result)
        return document

    def emit(self, document: DocumentT, render: Callable[[DocumentT], Any]) -> None:
        if self.as_json:
            print(json.dumps(document.model_dump(mode="json"), indent=2))
        else:
            show(render(document))


def takes(*flags: Flag, settings: bool = True) -> Callable[[Command], Command]:
    """Adds those flags and --json, and for a command with `settings` also --plugin and --set.

    The command's first argument is the `Invocation`.
    """

    def decorate(command: Command) -> Command:
        _, *own = signature(command).parameters.values()
        shared = (PLUGIN, _SET, _JSON) if settings else (_JSON,)
        every = [*own, *(flag.parameter for flag in (*flags, *shared))]

        @wraps(command)
        def run(as_json: bool, plugin: object = None, **given: Any) -> None:
            given["settings"] = _settings(flags, given) if settings else None
            command(Invocation(given, as_json), **{p.name: given[p.name] for p in own})

        run.__signature__ = Signature(every)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in every}
        return run

    return decorate


def _settings(flags: tuple[Flag, ...], given: dict[str, Any]) -> dict[str, Any]:
    """Takes the settings out of `given`. A flag overrides `--set`."""
    from cia_cli.base.settings import parse_assignments

    values = {flag.key: given.pop(flag.parameter.name) for flag in flags if flag.key}
    named = {k: v for k, v in values.items() if v is not False and v not in (None, (), [])}
    if "data.client_column" in named and not any(map(given.get, ("run", "weights", "predictions"))):
        named["federation.partition"] = "column"
    if not named.get("canaries", "0").isdecimal():
        named["records.canaries"] = named.pop("canaries")
    if "scenario.present" in named:
        named["scenario.present"] = list(map(_stretch, named["scenario.present"]))
    defences: dict[str, Any] = {f"defence.{name}": {} for name in named.pop("defence", ())}
    return defences | parse_assignments(given.pop("set") or ()) | named


def _stretch(text: str) -> list[int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*[-:]\s*(\d+)\s*", text)):
        raise InputError(f"--present '{text}' is no stretch of rounds.", "Write it as 200-400.")
    return [int(match[1]), int(match[2])]
