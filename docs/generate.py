"""Writes the pages of reference and docs/schemas/ from the code. `make docs` runs it."""

import ast
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from typer.main import get_command

from cia_cli.base.lazy import exported_names
from cia_cli.commands.main import app
from cia_cli.schema import manifest
from cia_cli.schema.documents import attacks, audit, comparison, listings, protect, t2i, training
from cia_cli.schema.documents import participant as participant
from cia_cli.schema.documents import recovery as recovery

DOCS = Path(__file__).parent
HEADING = """# Commands

`make docs` writes this page from `--help`. Each command also takes
[shared options](#shared-options).
"""
PYTHON_HEADING = """# Python reference

`make docs` writes this page from the docstrings. [Using cia from Python](python.md) is the
introduction, and [Writing a plugin](plugins.md) explains how the names of `cia_cli.plugin` fit
together. Every module that is not listed here is internal.
"""
PUBLIC = [f"cia_cli{part}" for part in ("", ".trainer", ".flower", ".nvflare", ".t2i", ".plugin")]
MODELS = {
    "audit": audit.AuditDocument,
    "compare": comparison.ComparisonDocument,
    "canaries": comparison.CanariesDocument,
    "sweep": comparison.SweepDocument,
    "protect": protect.ProtectDocument,
    "fl-train": training.TrainingDocument,
    "attack-mia": attacks.MembershipDocument,
    "attack-sia": attacks.SourceDocument,
    "attack-chain": attacks.ChainDocument,
    "attack-custom": attacks.CustomDocument,
    "attack-embedding": participant.EmbeddingDocument,
    "attack-property": participant.PropertyDocument,
    "attack-attribute": recovery.AttributeDocument,
    "attack-secrets": recovery.SecretsDocument,
    "attack-extract": recovery.ExtractionDocument,
    "attack-reconstruct": recovery.ReconstructionDocument,
    "t2i-infer": t2i.T2IInferenceDocument,
    "t2i-calibrate": t2i.T2ICalibrationDocument,
    "t2i-evaluate": t2i.T2IEvaluationDocument,
    "t2i-testbed": t2i.T2ITestbedDocument,
    "runs": listings.RunsDocument,
    "plugins": listings.PluginsDocument,
    "profiles": listings.ProfilesDocument,
    "run-manifest": manifest.Manifest,
    "run-round": manifest.RoundMarker,
}


def schemas() -> dict[str, dict]:
    return {name: model.model_json_schema(mode="serialization") for name, model in MODELS.items()}


def command_reference() -> str:
    """Each command with its own options, and then the others by the commands that share them."""
    commands = dict(_commands(get_command(app)))
    takers: dict[str, list[str]] = defaultdict(list)
    for name, command in commands.items():
        for option in command.params:
            takers[_entry(option)].append(name)
    entries: dict[tuple[str, ...], str] = defaultdict(str)
    for entry, names in takers.items():
        entries[tuple(names)] += entry

    parts = [HEADING]
    for name, command in commands.items():
        parts += [f"## cia {name}\n", f"{command.help}\n", entries.pop((name,), "")]
    parts.append("## Shared options\n")
    for names in sorted(entries, key=len, reverse=True):
        parts += [f"### {_title(names, commands)}\n", entries[names]]
    return "\n".join(filter(None, parts))


def _commands(group, prefix: str = "") -> Iterator[tuple]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{word} ")
        else:
            yield prefix + word, command


def _title(names: Sequence[str], every: Iterable[str]) -> str:
    others = [name for name in every if name not in names]
    if 2 * len(others) < len(names):
        return f"All commands but {_joined(others)}" if others else "All commands"
    return _joined(names)


def _joined(names: Sequence[str]) -> str:
    """Such as `audit, attack mia/sia`."""
    groups = groupby((name.split() for name in names), key=lambda words: words[0])
    return ", ".join(
        f"{first} {'/'.join(word for words in each for word in words[1:])}".strip()
        for first, each in groups
    )


def _entry(option) -> str:
    spelling = " / ".join([*option.opts, *option.secondary_opts])
    if option.param_type_name == "argument":
        spelling = option.metavar or spelling.upper()
    elif option.metavar:
        spelling += f" {option.metavar}"
    default = option.show_default if isinstance(option.show_default, str) else option.default
    note = "" if default in (None, False) else f" Default: {default}."
    return f"- `{spelling}`: {option.help}{' Required.' if option.required else note}\n"


def python_reference() -> str:
    """It reads the source, so the page is the same whichever libraries are installed."""
    parts, described = [PYTHON_HEADING], set()
    for module in PUBLIC:
        names = sorted(_public_names(module), key=str.lower)
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        parts += [f"## {module}\n", _prose(ast.get_docstring(_tree(module))), f"{links}\n"]
        for name in (each for each in names if each not in described):
            described.add(name)
            parts += [f"### {name}\n", *_described(*_definition(module, name))]
    return "\n".join(filter(None, parts))


def _file(module: str) -> Path:
    path = DOCS.parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _tree(module: str) -> ast.Module:
    return ast.parse(_file(module).read_bytes())


def _public_names(module: str) -> list[str]:
    if listed := _definition(module, "__all__"):
        return ast.literal_eval(listed[1].value)
    return exported_names(str(_file(module)))


def _definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The module and the statement that define the name. None if it is another library's."""
    for node in _tree(module).body:
        if _name(node) == name:
            return module, node
    for node in ast.walk(_tree(module)):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("cia_cli")
        if is_ours and name in (each.name for each in node.names):
            return _definition(node.module, name)
    return None


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return ast.unparse(target).removeprefix("self.")
    return getattr(node, "name", "")


def _documented(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, str]]:
    """Each statement with its docstring. That of an assignment is the string after it."""
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node, ast.get_docstring(node) or ""
        elif isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            yield node, str(after.value.value)
        else:
            yield node, ""


def _described(module: str, node: ast.stmt) -> Iterator[str]:
    text = next(text for each, text in _documented(_tree(module).body) if each is node)
    if isinstance(node, ast.FunctionDef):
        yield _code(_signature(node.name, node))
    elif isinstance(node, ast.ClassDef):
        for start in (each for each in node.body if _name(each) == "__init__"):
            yield _code(_signature(node.name, start))
    else:
        yield _code(ast.unparse(node))
    yield _prose(text)
    if isinstance(node, ast.ClassDef):
        public = {name for each in PUBLIC for name in _public_names(each)}
        for base in (name for name in map(ast.unparse, node.bases) if name in public):
            yield f"It also has all that [`{base}`](#{base.lower()}) has.\n"
        if members := dict(_members(module, node, public)):
            yield "Attributes and methods:\n"
            yield "".join(members.values())


def _members(module: str, owner: ast.ClassDef, public: set[str]) -> Iterator[tuple[str, str]]:
    """With those of its internal bases, which have no entry of their own."""
    for base in (name for name in map(ast.unparse, owner.bases) if name not in public):
        if found := _definition(module, base):
            yield from _members(*found, public)
    set_at_start = (each.body for each in owner.body if _name(each) == "__init__")
    attributes = [each for body in set_at_start for each in _documented(body) if each[1]]
    for node, text in [*attributes, *_documented(owner.body)]:
        if not (name := _name(node)) or name.startswith("_") or name == "model_config":
            continue
        shown = name if text else ast.unparse(node)
        if isinstance(node, ast.AnnAssign):
            shown = f"{name}: {ast.unparse(node.annotation)}"
        elif isinstance(node, ast.FunctionDef):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            shown = name if is_property else _signature(name, node, width=1000)
        yield name, f"- `{shown}`{': ' * bool(text)}{' '.join(text.split())}\n"


def _signature(name: str, function: ast.FunctionDef, width: int = 90) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args)).replace("=", " = ")
    gives = ast.unparse(function.returns).strip("'")
    ending = "" if gives == "None" else f" -> {gives}"
    if len(name + arguments + ending) > width:
        # A comma inside brackets belongs to a type.
        each = re.split(r", (?![^\[(]*[\])])(?=\*|\w+:)", arguments)
        arguments = "".join(f"\n    {argument}," for argument in each) + "\n"
    return f"{name}({arguments}){ending}"


def _prose(docstring: str | None) -> str:
    """As Markdown, in which the section `Args` is a list and `Example` is code."""
    parts = []
    for paragraph in filter(None, re.split(r"\n\n(?! )", docstring or "")):
        title, _, body = paragraph.partition("\n")
        if title == "Args:":
            parts.append(re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(body)) + "\n")
        elif title == "Example:":
            parts += ["For example:\n", _code(textwrap.dedent(body))]
        else:
            parts.append(f"{paragraph}\n")
    return "\n".join(parts)


def _code(text: str) -> str:
    return f"```\n{text}\n```\n"


PAGES = {"commands.md": command_reference, "python-reference.md": python_reference}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
    (DOCS / "schemas").mkdir(exist_ok=True)
    for name, schema in schemas().items():
        (DOCS / "schemas" / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
