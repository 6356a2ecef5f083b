"""What every load of pretrained weights shares: quiet libraries, and failures as messages."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
from safetensors import SafetensorError

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest

_LONGEST_REASON = 300
# A download can break off, and the libraries meet a malformed config with any of the others.
_FAILURES = (
    *(OSError, HTTPError, SafetensorError),
    *(ValueError, LookupError, TypeError, AttributeError, ImportError, RuntimeError),
)


def quieten_libraries() -> None:
    """Their bars and advice would tear the live display. A download's own bar stays."""
    for library in (diffusers.utils, transformers.utils):
        library.logging.set_verbosity(logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_tqdm_hook(
        lambda make, arguments, keywords: make(*arguments, **{**keywords, "disable": True})
    )


@contextmanager
def loading(what: str, remedy: str) -> Iterator[None]:
    quieten_libraries()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _FAILURES as error:
        reason = " ".join(str(error).split())[:_LONGEST_REASON].rstrip(".")
        raise InputError(f"Cannot load {what}: {reason}.", remedy) from error


def complete_model(kind: Any, name: str, **where: str | None) -> Any:
    """A transformers model, which the library would otherwise fill up with random weights."""
    model, report = kind.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, dtype=torch.float32, **where
    )
    if report["missing_keys"]:
        raise ValueError(f"its file lacks {len(report['missing_keys'])} of the weights")
    return model.eval().requires_grad_(False)


def weights_digest(model: torch.nn.Module) -> str:
    """Leaves out the layers' names, which libraries change: a calibration must outlive that."""
    return digest(sorted(digest(weights) for weights in model.parameters()))
