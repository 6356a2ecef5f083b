"""The changes that the holder of a fine-tune can work out, where its start is not simply public."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from cia_cli.plugin import Round

from .models import Weights

# Of the entries that changed. A smaller head adds nothing to them.
_LEAST_NEW = 0.05
# A plain LoRA's product is about as large as its halves let it be.
_CANCELLING = 0.5


def changes(
    published: Sequence[Round], new: Sequence[str]
) -> Iterator[tuple[Sequence[Round], bool]]:
    """Each as rounds, with whether a random start is left in it as noise."""
    start, end = published[0].start(), published[-1].result()

    def between(first: Weights, last: Weights) -> list[Round]:
        return [replace(published[0], start=lambda: first, result=lambda: last)]

    if plain := _as_plain_lora(end):
        zeros = {name: torch.zeros_like(each) for name, each in plain.items() if "lora_B" in name}
        published = between(start | plain | zeros, end | plain)
    yield published, False
    changed = sum(each.numel() for name, each in end.items() if not each.equal(start[name]))
    # A new layer's start is small, and zero is the best guess at it.
    zeros = {name: torch.zeros_like(end[name]) for name in new if "lora_" not in name}
    if sum(each.numel() for each in zeros.values()) > _LEAST_NEW * changed:
        yield between(end | zeros, end), True


def _as_plain_lora(model: Weights) -> Weights:
    """The same adapter with an orthonormal A, if its halves mostly cancel each other.

    PiSSA is published so, with its start subtracted. Only the product is then a change.
    """
    names = {
        a: a.replace("lora_A", "lora_B") for a in model if "lora_A" in a and model[a].ndim == 2
    }
    pairs = {(a, b): (model[a], model[b]) for a, b in names.items() if b in model}
    shares = [
        ((b.T @ b) * (a @ a.T)).sum().abs().sqrt() * len(a) ** 0.5 / (a.norm() * b.norm())
        for a, b in pairs.values()
    ]
    if not (shares and torch.stack(shares).median() < _CANCELLING):
        return {}
    plain: Weights = {}
    for (of_a, of_b), (a, b) in pairs.items():
        if len(a) <= a.shape[1]:
            directions, mix = torch.linalg.qr(a.T)
            plain |= {of_a: directions.T.contiguous(), of_b: b @ mix.T}
    return plain
