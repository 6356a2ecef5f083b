"""Finds the installed plugins through the `cia` entry points."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

import pluggy

from cia_cli import hookspecs
from cia_cli.errors import InputError, unknown_name
from cia_cli.hookspecs import Spec

SpecT = TypeVar("SpecT", bound=Spec)


@dataclass
class Registry:
    specs: list[Spec] = field(default_factory=list)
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


@cache
def installed() -> Registry:
    registry = Registry()
    providers: dict[tuple[str, str], list[tuple[str, Spec]]] = defaultdict(list)
    for entry in sorted(entry_points(group="cia"), key=lambda entry: entry.value):
        try:
            for spec in _specs_of(entry.load()):
                providers[spec.kind, spec.name].append((entry.value, spec))
        except Exception as error:
            registry.problems.append(f"The plugin {entry.value} failed to load: {error!r}.")
    for (_, name), found in providers.items():
        if len(found) == 1:
            registry.specs.append(found[0][1])
        else:
            # Picking either would put one attack's figures under the other's name.
            modules = " and ".join(module for module, _ in found)
            registry.problems.append(
                f"The {found[0][1].noun()} '{name}' is left out: {modules} both register it."
            )
    return registry


def _specs_of(plugin: object) -> list[Spec]:
    manager = pluggy.PluginManager("cia")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    answers = [*manager.hook.register_attacks(), *manager.hook.register_defences()]
    return [spec for specs in answers for spec in specs]
