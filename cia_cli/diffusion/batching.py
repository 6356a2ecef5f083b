"""Fits a text-to-image model's work into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cia_cli.base.batching import Batcher


def picture_batcher(start: int) -> Batcher:
    remedy = "Free some memory, or --set model.precision=float16, model.offload=true or "
    return Batcher(start, "picture", f"{remedy}model.checkpointing=true.")


@contextmanager
def on_device(device: torch.device, *parts: Any) -> Iterator[None]:
    """Brings in the parts that are offloaded. They stay if a backward pass will need them."""
    away = [part for part in parts if part.device.type != device.type]
    for part in away:
        part.to(device)
    yield
    for part in () if torch.is_grad_enabled() else away:
        part.to("cpu")
