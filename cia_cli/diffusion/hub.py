"""Loads the parts of a text-to-image model, whole and quietly."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import diffusers

from cia_cli.base import hub
from cia_cli.base.errors import InputError


def quieten_libraries() -> None:
    hub.quieten_transformers()
    diffusers.utils.logging.set_verbosity(logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()


def loading(what: str, remedy: str) -> AbstractContextManager[None]:
    quieten_libraries()
    return hub.loading(what, remedy)


def require_safetensors(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise InputError(
            f"{path} is not a .safetensors file, and other checkpoints can run code when read.",
            "Convert it to safetensors, or fetch that form of it.",
        )


def complete_model(kind: Any, name: str, dtype: str = "float32", **where: str | None) -> Any:
    """A transformers model, which the library would otherwise fill up with random weights."""
    model, report = kind.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, dtype=dtype, **where
    )
    if report["missing_keys"]:
        raise ValueError(f"its file lacks {len(report['missing_keys'])} of the weights")
    return model.eval().requires_grad_(False)
