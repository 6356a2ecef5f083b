"""What a release makes public: names, signatures, commands, plugins and the keys of its JSON.

    python -m tests.promises.inventory

On a release, that writes pinned/inventory-VERSION.json. It never replaces one.
"""

import inspect
import json
import sys
from importlib import import_module

import typer
from typer.testing import CliRunner

import cia_cli
from cia_cli.commands.main import app
from tests.promises import pins

MODULES = ("cia_cli", "cia_cli.plugin", "cia_cli.flower", "cia_cli.t2i")
SCHEMAS = pins.PINNED.parents[2] / "docs" / "schemas"
_SPECIAL = ("__add__", "__call__", "__enter__", "__exit__", "__getitem__", "__len__")
_TYPES = {"integer": "number", "null": None}


def released(section):
    """A section's entries in every release, each as (release, name, entry)."""
    for file in sorted(pins.PINNED.glob("inventory-*.json")):
        for key, entry in pins.read(file.stem).items():
            if key.startswith(f"{section} "):
                yield file.stem.removeprefix("inventory-"), key.partition(" ")[2], entry


def find(name):
    module, _, last = name.rpartition(".")
    return getattr(import_module(module), last)


def parameters(function):
    """Each as [name, kind], and a default's value, or "..." if that is no plain one."""
    found, by_keyword = [], False
    for each in inspect.signature(function).parameters.values():
        if each.name.startswith("_"):
            by_keyword = True
            continue
        kind = each.kind.name
        entry = [each.name, "KEYWORD_ONLY" if by_keyword and "POSITIONAL_" in kind else kind]
        if each.default is not each.empty:
            entry.append(each.default if isinstance(each.default, str | int | float) else "...")
        found.append(entry)
    return found


def broken_calls(before, function):
    """The ways in which a call that fitted the parameters `before` no longer fits."""
    now = {each[0]: each for each in parameters(function)}
    places = [name for name, kind, *_ in now.values() if kind.startswith("POSITIONAL")]
    problems = []
    for place, (name, kind, *default) in enumerate(before):
        if kind.startswith("VAR"):
            problems += [f"{kind} is gone"] * all(each[1] != kind for each in now.values())
        elif name not in now:
            problems.append(f"{name} is gone")
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} is now {now[name][1]}")
        elif kind.startswith("POSITIONAL") and places.index(name) != place:
            problems.append(f"{name} has moved")
        elif default and (not now[name][2:] or default not in (["..."], now[name][2:])):
            problems.append(f"{name} has lost its default")
    known = {each[0] for each in before}
    return problems + [f"{name} is required" for name in _required(function) if name not in known]


def _required(function):
    return [
        each.name
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and not each.kind.name.startswith("VAR")
    ]


def declared(cls):
    """The attributes that a class is known to have, short of making one."""
    annotated = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
    return {*dir(cls), *annotated}


def _describe_class(cls, public):
    own = [base for base in cls.__mro__ if base.__module__.startswith("cia_cli")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    names = sorted(
        name for name in names if name in _SPECIAL or not name.startswith(("_", "model_"))
    )
    members = {name: getattr(cls, name, None) for name in names}
    fields = getattr(cls, "__dataclass_fields__", {})
    methods = {
        name: parameters(member)
        for name, member in members.items()
        if callable(member) and name not in fields
    }
    nearest_foreign = next(base for base in cls.__mro__ if base not in own)
    bases = [public[base] for base in cls.__mro__[1:] if base in public]
    if nearest_foreign is not object:
        bases.append(f"{nearest_foreign.__module__}.{nearest_foreign.__name__}")
    return {
        "bases": bases,
        # One that needs a private argument is handed to a program, and never made by it.
        "constructor": None if any(n.startswith("_") for n in _required(cls)) else parameters(cls),
        "methods": methods,
        "attributes": [name for name in names if name not in methods],
    }


def commands(command=None, words="cia"):
    """Each command's flags and arguments, by its words."""
    command = command or typer.main.get_command(app)
    flags, arguments = {}, []
    for each in command.params:
        traits = {
            "required": each.required,
            "repeatable": each.multiple or each.nargs == -1,
            "switch": getattr(each, "is_flag", False),
        }
        entry = [trait for trait, holds in traits.items() if holds]
        if isinstance(each.default, str | int | float) and each.default is not False:
            entry.append(f"default {each.default}")
        if each.param_type_name == "argument":
            arguments.append(entry)
        else:
            flags |= dict.fromkeys([*each.opts, *each.secondary_opts], entry)
    found = {words: {"flags": flags, "arguments": arguments}}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{words} {name}")
    return found


def listing(name):
    return json.loads(CliRunner().invoke(app, [name, "--json"]).stdout)[name]


def plugins():
    return {f"{each['kind']}.{each['name']}": list(each["options"]) for each in listing("plugins")}


def profiles():
    return [each["name"] for each in listing("profiles")]


def schema_shape(name):
    """All the keys that a document can have, by its published schema, as `pins.shape` has them."""
    schema = json.loads((SCHEMAS / f"{name}.json").read_text("utf-8"))

    def shape(node):
        if "$ref" in node:
            return shape(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if choices := node.get("anyOf") or node.get("oneOf"):
            shapes = [each for each in map(shape, choices) if each is not None]
            objects = [each for each in shapes if isinstance(each, dict)]
            merged = shapes[0] if len(shapes) == 1 else None
            for each in objects:
                merged = pins.merge(merged, each)
            return merged
        if "properties" in node:
            return {key: shape(each) for key, each in node["properties"].items()}
        if node.get("type") == "array":
            return [shape(node.get("items", {}))]
        return (
            {} if node.get("type") == "object" else _TYPES.get(node.get("type"), node.get("type"))
        )

    return shape(schema)


def main():
    name = f"inventory-{cia_cli.__version__}"
    if (pins.PINNED / f"{name}.json").exists():
        sys.exit(f"{name}.json exists, and what a release made public does not change.")
    names = [f"{module}.{each}" for module in MODULES for each in import_module(module).__all__]
    classes = {find(each): each for each in names if inspect.isclass(find(each))}
    entries = {f"module {module}": import_module(module).__all__ for module in MODULES}
    for each in names:
        if inspect.isfunction(find(each)):
            entries[f"function {each}"] = parameters(find(each))
        elif inspect.isclass(find(each)):
            entries[f"class {each}"] = _describe_class(find(each), classes)
    entries |= {f"command {words}": entry for words, entry in commands().items()}
    entries |= {f"plugin {plugin}": options for plugin, options in plugins().items()}
    entries |= {f"profile {profile}": None for profile in profiles()}
    documents = sorted(file.stem for file in SCHEMAS.glob("*.json"))
    entries |= {f"document {d}": schema_shape(d) for d in documents if not d.startswith("run-")}
    pins.write(name, entries)


if __name__ == "__main__":
    main()
