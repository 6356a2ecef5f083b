"""Turns prompts into what the denoiser is conditioned on, with a learnt token if there is one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map

from cia_cli.base.batching import Batcher
from cia_cli.diffusion.families.base import Conditioning, Family
from cia_cli.diffusion.placing import on_device
from cia_cli.diffusion.weights import text_encoders

TEMPLATE = "a photo of a"
TOKEN = "<query>"
# One token for CLIP and for T5.
_ANY_WORD = "of"
# Some hundreds of FLUX's prompts.
_MOST_KEPT = 2e9


class Prompter:
    """Encodes each text once. A learnt token is one vector: those of the encoders, end to end.

    `read_encoders` gives the text encoders from their files, if they are as those have them.
    """

    def __init__(
        self,
        family: Family,
        device: torch.device,
        read_encoders: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        self._family, self._pipeline, self._device = family, family.pipeline, device
        self._read_encoders = read_encoders
        self._kept: dict[str, Conditioning] = {}

    def texts(self, prompts: Sequence[str]) -> Conditioning:
        known = self._kept
        known = known | self._encoded([p for p in dict.fromkeys(prompts) if p not in known])
        rows = [known[each] for each in prompts]
        return dict(tree_map(lambda *each: _stacked(each).to(self._device), *rows))

    def unguided(self, count: int) -> Conditioning:
        """What guidance steers away from."""
        return self._family.unguided(self.texts([""] * count))

    @torch.no_grad()
    def prepare(self, prompts: Iterable[str], batcher: Batcher, then_free: bool) -> None:
        """Encodes the prompts in one visit to the device. Freed encoders are read again at need."""
        wanted = set(prompts)
        if new := sorted(wanted - self._kept.keys()):
            with on_device(self._device, *self.encoders().values()):
                for _ in batcher.each("prompts", len(new), lambda r: self._encoded(new[r])):
                    if new[0] not in self._kept:  # There is no room for more.
                        break
        if then_free and self._read_encoders and wanted <= self._kept.keys():
            for name in text_encoders(self._pipeline):
                setattr(self._pipeline, name, None)

    def encoders(self) -> dict[str, Any]:
        if self._read_encoders and not text_encoders(self._pipeline):
            for name, encoder in self._read_encoders().items():
                setattr(self._pipeline, name, encoder)
        return text_encoders(self._pipeline)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For a block in which the encoders have other weights."""
        kept, self._kept = self._kept, {}
        try:
            yield
        finally:
            self._kept = kept

    def tokens(self, tokens: Tensor) -> Conditioning:
        """The template with each row of `tokens` as its last word."""
        # A hook changes no tokenizer, and gives each row of a batch a vector of its own.
        encoders = self.encoders()
        with ExitStack() as hooks, on_device(self._device, *encoders.values()):
            for name, part in zip(self._words.values(), self._per_encoder(tokens), strict=True):
                tokenizer = getattr(self._pipeline, name.replace("text_encoder", "tokenizer"))
                replace = partial(_replace, len(tokenizer(TEMPLATE).input_ids) - 1, part)
                # T5 looks its words up in a second table, which shares the first one's weights.
                table = getattr(getattr(encoders[name], "encoder", None), "embed_tokens", None)
                table = encoders[name].get_input_embeddings() if table is None else table
                hooks.enter_context(table.register_forward_hook(replace))
            prompts = [f"{TEMPLATE} {_ANY_WORD}"] * len(tokens)
            return self._family.encode_prompts(prompts, self._device)

    def first_guess(self) -> Tensor:
        """The mean of all words, since nothing is known of what a query shows."""
        return torch.cat([mean.to(self._device) for mean, _ in self._usual_words])

    def no_longer_than_words(self, tokens: Tensor) -> Tensor:
        parts = zip(self._per_encoder(tokens), self._usual_words, strict=True)
        return torch.cat([part.renorm(2, 0, length) for part, (_, length) in parts], dim=1)

    def as_saved(self, token: Tensor) -> dict[str, Tensor]:
        """The token under the keys that `load_textual_inversion` and its users expect."""
        names = self._words if len(self._words) > 1 else (TOKEN,)
        parts = self._per_encoder(token[None])
        return {name: part.clone() for name, part in zip(names, parts, strict=True)}

    @torch.no_grad()
    def _encoded(self, prompts: Sequence[str]) -> dict[str, Conditioning]:
        if not prompts:
            return {}
        with on_device(self._device, *self.encoders().values()):
            together = tree_map(Tensor.cpu, self._family.encode_prompts(prompts, self._device))
        rows = {p: tree_map(lambda x, at=at: x[at], together) for at, p in enumerate(prompts)}
        size = sum(each[0].nbytes for each in tree_leaves(together))
        # The latest stay, since each is asked for again with every draw of noise.
        most = max(int(_MOST_KEPT // max(size, 1)), len(rows))
        self._kept = dict(list((self._kept | rows).items())[-most:])
        return rows

    @cached_property
    def _words(self) -> dict[str, str]:
        return {key: name for key, name in self._family.words.items() if name in self.encoders()}

    @cached_property
    def _usual_words(self) -> list[tuple[Tensor, float]]:
        """Each encoder's mean word, and the mean length of its words."""
        encoders = map(self.encoders().get, self._words.values())
        tables = (each.get_input_embeddings().weight.detach().float() for each in encoders if each)
        return [(table.mean(dim=0), float(table.norm(dim=1).mean())) for table in tables]

    def _per_encoder(self, tokens: Tensor) -> Sequence[Tensor]:
        return torch.split(tokens, [len(mean) for mean, _ in self._usual_words], dim=1)


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    """Where prompts differ in length, zeros pad both their states and their masks."""
    return pad_sequence(list(rows), batch_first=True)


def _replace(place: int, vectors: Tensor, _table: object, _ids: object, words: Tensor) -> Tensor:
    return torch.cat([words[:, :place], vectors[:, None].to(words), words[:, place + 1 :]], dim=1)
