"""The tokens that were learnt with a LoRA: bundled in its file, or in a file beside it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import load_file

from cia_cli.core.weights import Weights
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.weights import text_encoders

BUNDLED = ("bundle_emb.", "emb_params", "string_to_param")
_IN_A_BUNDLE = re.compile(r"bundle_emb\.(.+?)\.(string_to_param\.\*|\w+)")
_OF_FIRST_ENCODER = ("emb_params", "string_to_param.*")
_IN_A_TRAINERS_FOLDER = ("*_emb.*", "embeddings.*", "learned_embeds.*", "learned_embeds_2.*")
_PICKLES = (".pt", ".bin", ".ckpt")

Words = dict[str, dict[str, torch.Tensor]]
"""Each token's vectors, by the key of their text encoder."""


def learnt_words(lora: Path, tensors: Weights, in_its_folder: bool) -> Words:
    words: Words = defaultdict(dict)
    for key in (key for key in tensors if key.startswith(BUNDLED)):
        found = _IN_A_BUNDLE.fullmatch(key)
        token, encoder = found.groups() if found else (lora.stem, key)
        words[token]["0" if encoder in _OF_FIRST_ENCODER else encoder] = tensors[key]
    for file in _files_beside(lora, in_its_folder):
        for key, vectors in load_file(file).items():
            if file.name.startswith("learned_embeds"):
                words[key]["1" if file.stem.endswith("_2") else "0"] = vectors
                continue
            # Pivotal tuning numbers its tokens.
            for row, vector in enumerate(torch.atleast_2d(vectors)):
                if words[f"<s{row}>"].setdefault(key, vector) is not vector:
                    raise ValueError(f"both {file.name} and another file beside it hold <s{row}>")
    return words


def add_words(pipeline: Any, family: type[Family], words: Words) -> None:
    encoders, loader = text_encoders(pipeline), diffusers.loaders.TextualInversionLoaderMixin()
    # Not every pipeline that can take a token has this loader, which needs nothing else of one.
    loader.hf_device_map = {}
    places = {str(number): name for number, name in enumerate(family.words.values())}
    for token, vectors in words.items():
        for key, vector in vectors.items():
            name = family.words.get(key) or places.get(key.removeprefix("text_encoders_"))
            if name not in encoders:
                raise ValueError(f"the model has no text encoder ({key}) for its token {token}")
            tokenizer = getattr(pipeline, name.replace("text_encoder", "tokenizer"))
            if vector.ndim > 1 and len(vector) > 1 and not isinstance(pipeline, type(loader)):
                raise ValueError(f"{family.name} cannot spell out {token}, of several vectors")
            loader.load_textual_inversion(
                {token: vector}, tokenizer=tokenizer, text_encoder=encoders[name]
            )


def _files_beside(lora: Path, in_its_folder: bool) -> list[Path]:
    """A file with any name shares its folder with other LoRAs, and only its namesake is its own."""
    files = [file for file in sorted(lora.parent.iterdir()) if file.stem == f"{lora.stem}_emb"]
    if in_its_folder:
        files = sorted({file for each in _IN_A_TRAINERS_FOLDER for file in lora.parent.glob(each)})
    readable = [file for file in files if file.suffix in (".safetensors", ".pti")]
    for file in files:
        if file.suffix in _PICKLES and file.with_suffix(".safetensors") not in readable:
            raise ValueError(
                f"its tokens are in {file.name}, which can run code when read. "
                "Convert that to safetensors"
            )
    return readable
