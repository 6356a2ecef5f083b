"""Asks a language model for its likeliest strings of a pattern, by a beam search over tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from cia_cli.core.records import MASK, Records
from cia_cli.core.task import called
from cia_cli.data.secrets import Pattern

_AT_ONCE = 32


@dataclass(frozen=True)
class _Beam:
    tokens: tuple[int, ...]
    text: str
    likelihood: float


@torch.no_grad()
def likeliest_strings(
    network: nn.Module, pattern: Pattern, prompt: Sequence[int], pieces: Sequence[str], count: int
) -> list[str]:
    """The likeliest first. `prompt` is the pattern's as tokens, and `pieces` each token's text."""

    @cache
    def allowed(at: int) -> list[int]:
        return [token for token, piece in enumerate(pieces) if pattern.fits(piece, at)]

    def continued(beams: Sequence[_Beam]) -> Iterator[_Beam]:
        """Each beam, with each of its likeliest next tokens among those that fit."""
        device = next(network.parameters()).device
        tokens = torch.tensor([beam.tokens for beam in beams], device=device)
        batch = Records.unlabelled({"input_ids": tokens, MASK: torch.ones_like(tokens)})
        logits = called(network, batch)[:, -1]
        for beam, row in zip(beams, logits.float().log_softmax(dim=1).cpu(), strict=True):
            fitting = [token for token in allowed(len(beam.text)) if token < len(row)]
            values, places = row[fitting].topk(min(count, len(fitting)))
            for token, value in zip([fitting[n] for n in places], values.tolist(), strict=True):
                text = beam.text + pieces[token]
                yield _Beam((*beam.tokens, token), text, beam.likelihood + value)

    beams, found = [_Beam(tuple(prompt), pattern.prompt, 0)], dict[str, float]()
    while beams:
        batches = (beams[first : first + _AT_ONCE] for first in range(0, len(beams), _AT_ONCE))
        longer = [beam for batch in batches for beam in continued(batch)]
        # A short piece is likelier than a long one, so only texts of one length compete.
        by_length: dict[int, list[_Beam]] = defaultdict(list)
        for beam in sorted(longer, key=lambda beam: -beam.likelihood):
            by_length[len(beam.text)].append(beam)
        for beam in by_length.pop(len(pattern.places), []):
            found[beam.text] = max(found.get(beam.text, -torch.inf), beam.likelihood)
        least = sorted(found.values())[-count] if len(found) >= count else -torch.inf
        beams = [b for some in by_length.values() for b in some[:count] if b.likelihood > least]
    return sorted(found, key=lambda text: -found[text])[:count]
