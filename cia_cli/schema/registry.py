"""Finds the installed plugins through the `cia` entry points."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pluggy

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.files import user_path
from cia_cli.base.references import import_file, trust
from cia_cli.schema.specs import BUILT_IN_SPECS, Spec

SpecT = TypeVar("SpecT", bound=Spec)

_DISTRIBUTION = "cia-cli"
_PROVIDED = ("attacks", "defences", "kinds", "checks", "sources", "families")
_HOOKS = [f"register_{what}" for what in _PROVIDED]


@dataclass
class Registry:
    specs: list[Spec] = field(default_factory=list)
    kinds: list[Any] = field(default_factory=list)
    """The kinds of attack that plugins brought."""
    checks: list[Any] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)
    families: list[Any] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why plugins were left out. One that is broken does not take the others with it."""

    def of_kind(self, kind: type[SpecT]) -> dict[str, SpecT]:
        return {spec.name: spec for spec in self.specs if isinstance(spec, kind)}

    def find(self, kind: type[SpecT], name: str, also_known: tuple[str, ...] = ()) -> SpecT:
        """The spec of that name. `also_known` are further names to suggest if there is none."""
        specs = self.of_kind(kind)
        if name not in specs:
            error = unknown_name(kind.noun(), name, [*specs, *also_known])
            raise InputError(error.cause, " ".join([error.remedy, *self.problems]))
        return specs[name]

    def in_section(self, section: str, name: str) -> Spec:
        """The plugin whose options stand under `section.name` in a profile."""
        kind = next((kind for kind in BUILT_IN_SPECS if kind.kind == section), None)
        others = [spec for spec in self.specs if spec.section() == section]
        return self.find(kind, name) if kind else replace(self, specs=others).find(Spec, name)


def installed() -> Registry:
    return _discovered(trust.plugins)


@cache
def _discovered(files: tuple[Path, ...]) -> Registry:
    registry = Registry()
    providers: dict[tuple[str, str], list[tuple[str, Spec]]] = defaultdict(list)
    entries = sorted(entry_points(group="cia"), key=lambda entry: entry.value)
    loaders = {entry.value: entry.load for entry in entries}
    loaders |= {str(path): partial(import_file, path) for path in files}
    own = {entry.value for entry in entries if entry.dist and entry.dist.name == _DISTRIBUTION}
    for source, load in loaders.items():
        try:
            provided = _provided_by(load())
            registry.kinds += provided.kinds
            registry.checks += provided.checks
            registry.sources += provided.sources
            registry.families += provided.families
            for spec in provided.specs:
                providers[spec.kind, spec.name].append((source, spec))
        except (Exception, SystemExit) as error:
            registry.problems.append(f"The plugin {source} failed to load: {error!r}.")
    known = {each.kind for each in (*BUILT_IN_SPECS, *(kind.spec for kind in registry.kinds))}
    for (kind, name), found in providers.items():
        if kind not in known:
            registry.problems.append(
                f"The attack '{name}' of {found[0][0]} is left out: no plugin registers its kind, "
                f"'{kind}'. Return a Kind for it from register_kinds."
            )
            continue
        built_in = [spec for source, spec in found if source in own]
        others = " and ".join(source for source, _ in found if source not in own)
        registry.specs += built_in or [spec for _, spec in found if len(found) == 1]
        if len(found) > 1:
            # Picking one would put an attack's figures under another's name.
            why = "a built-in one has that name" if built_in else "they share that name"
            noun = found[0][1].noun()
            registry.problems.append(f"The {noun} '{name}' of {others} is left out: {why}.")
    return registry


def load_plugin(path: str | Path) -> list[str]:
    """Registers the plugin in the Python file at `path`. Returns what is wrong with any plugin."""
    if not user_path(path).is_file():
        raise InputError(f"There is no plugin file {path}.", "Give the path of a .py file.")
    trust.plugins = tuple(dict.fromkeys((*trust.plugins, user_path(path).resolve())))
    _discovered.cache_clear()
    return list(installed().problems)


def _provided_by(plugin: object) -> Registry:
    manager = pluggy.PluginManager("cia")
    manager.register(plugin)
    hooks = vars(manager.hook)
    for name in hooks.keys() - _HOOKS:
        if not all(each.optionalhook for each in hooks[name].get_hookimpls()):
            raise TypeError(f"its hook {name} is not among {', '.join(_HOOKS)}")
    attacks, defences, kinds, *others = (
        list(chain.from_iterable(hooks[name]())) if name in hooks else [] for name in _HOOKS
    )
    specs = attacks + defences
    if not (specs or kinds or any(others)) or not all(isinstance(s, Spec) for s in specs):
        raise TypeError("it needs a function marked @hookimpl that returns a list of specs")
    if taken := {kind.spec.kind for kind in kinds} & {kind.kind for kind in BUILT_IN_SPECS}:
        raise TypeError(f"there is a built-in kind named {taken.pop()}")
    return Registry(specs, kinds, *others)
