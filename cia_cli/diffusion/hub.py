"""Loads the parts of a text-to-image model, whole and quietly."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import diffusers
import torch

from cia_cli.base import hub
from cia_cli.base.hashing import digest


def quieten_libraries() -> None:
    hub.quieten_transformers()
    diffusers.utils.logging.set_verbosity(logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()


def loading(what: str, remedy: str) -> AbstractContextManager[None]:
    quieten_libraries()
    return hub.loading(what, remedy)


def complete_model(kind: Any, name: str, dtype: str = "float32", **where: str | None) -> Any:
    """A transformers model, which the library would otherwise fill up with random weights."""
    model, report = kind.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, dtype=dtype, **where
    )
    if report["missing_keys"]:
        raise ValueError(f"its file lacks {len(report['missing_keys'])} of the weights")
    return model.eval().requires_grad_(False)


def weights_digest(model: torch.nn.Module) -> str:
    """Leaves out the layers' names, which libraries change: a calibration must outlive that."""
    return digest(sorted(digest(weights) for weights in model.parameters()))
