"""Turns prompts into what the denoiser is conditioned on, with a learnt token if there is one."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from cia_cli.diffusion.batching import on_device

TEMPLATE = "a photo of a"
TOKEN = "<query>"

Conditioning = dict[str, Any]
"""Keyword arguments of the denoiser."""


class Prompter:
    """A learnt token is one vector. For XL it is those of both text encoders, end to end."""

    def __init__(self, pipeline: Any, resolution: int, device: torch.device) -> None:
        self._pipeline, self._resolution, self._device = pipeline, resolution, device
        self._is_xl = hasattr(pipeline, "text_encoder_2")
        suffixes = ("", "_2") if self._is_xl else ("",)
        self._tokenizers = [getattr(pipeline, f"tokenizer{suffix}") for suffix in suffixes]
        self._encoders = [getattr(pipeline, f"text_encoder{suffix}") for suffix in suffixes]
        self._tables = [encoder.get_input_embeddings() for encoder in self._encoders]
        self._word_lengths = [float(t.weight.float().norm(dim=1).mean()) for t in self._tables]

    def texts(self, prompts: Sequence[str]) -> Conditioning:
        return self._encode(prompts, guided=False)

    def unguided(self, count: int) -> Conditioning:
        """What guidance steers away from. For XL that is zeros, not the empty prompt."""
        return self._encode([""] * count, guided=True)

    def tokens(self, tokens: torch.Tensor) -> Conditioning:
        """The template with each row of `tokens` as its last word."""
        # A hook changes no tokenizer, and gives each row of a batch a vector of its own.
        parts = self._per_encoder(tokens)
        with ExitStack() as hooks:
            for tokenizer, table, part in zip(self._tokenizers, self._tables, parts, strict=True):
                place = len(tokenizer(TEMPLATE).input_ids) - 1
                hooks.enter_context(table.register_forward_hook(partial(_replace, place, part)))
            return self.texts([f"{TEMPLATE} a"] * len(tokens))

    def first_guess(self) -> torch.Tensor:
        """The mean of all words, since nothing is known of what a query shows."""
        means = [table.weight.float().mean(dim=0) for table in self._tables]
        return torch.cat(means).to(self._device)

    def no_longer_than_words(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = zip(self._per_encoder(tokens), self._word_lengths, strict=True)
        return torch.cat([part.renorm(2, 0, length) for part, length in parts], dim=1)

    def as_saved(self, token: torch.Tensor) -> dict[str, torch.Tensor]:
        """The token under the keys that `load_textual_inversion` and its users expect."""
        names = ("clip_l", "clip_g") if self._is_xl else (TOKEN,)
        parts = self._per_encoder(token[None])
        return {name: part.clone() for name, part in zip(names, parts, strict=True)}

    def _encode(self, prompts: Sequence[str], guided: bool) -> Conditioning:
        with on_device(self._device, *self._encoders):
            encoded = self._pipeline.encode_prompt(
                prompt=list(prompts),
                device=self._device,
                num_images_per_prompt=1,
                do_classifier_free_guidance=guided,
            )
        # Each result comes as a pair: the prompt's own, and then what guidance steers away from.
        states, *pooled = encoded[1::2] if guided else encoded[::2]
        conditioning: Conditioning = {"encoder_hidden_states": states}
        if self._is_xl:
            side = self._resolution
            uncropped = states.new_tensor([side, side, 0, 0, side, side]).expand(len(states), -1)
            conditioning["added_cond_kwargs"] = {"text_embeds": pooled[0], "time_ids": uncropped}
        return conditioning

    def _per_encoder(self, tokens: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(tokens, [table.weight.shape[1] for table in self._tables], dim=1)


def _replace(
    place: int, vectors: torch.Tensor, _table: object, _ids: object, words: torch.Tensor
) -> torch.Tensor:
    return torch.cat([words[:, :place], vectors[:, None].to(words), words[:, place + 1 :]], dim=1)
