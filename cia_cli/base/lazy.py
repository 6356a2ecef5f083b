"""Public names whose modules load on first use, since most of them import torch."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def lazy_attributes(file: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which carries out its imports under `TYPE_CHECKING` on demand."""

    def attribute(name: str) -> Any:
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
                return getattr(import_module(str(node.module)), name)
        raise AttributeError(f"{file} has no attribute {name!r}")

    return attribute


def exported_names(file: str) -> list[str]:
    """A module's `__all__`: the public names that it imports in the form `name as name`."""
    aliases = (n for n in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(n, ast.alias))
    return sorted(each.name for each in aliases if each.asname and not each.name.startswith("_"))
