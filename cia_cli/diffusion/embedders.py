"""Embedders: what "alike" means for two pictures. None stands in for another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional
from torchvision.transforms.functional import normalize

from cia_cli.base.batching import Batcher
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.batching import PictureBatcher
from cia_cli.diffusion.hub import complete_model, loading
from cia_cli.diffusion.options import EmbedderName
from cia_cli.diffusion.weights import weights_digest

CLIP = "timm/vit_base_patch32_clip_224.openai"
DINOV2 = "facebook/dinov2-small"
_ALTERNATIVES = {"clip": f"--embedder dinov2 ({DINOV2})", "dinov2": f"--embedder clip ({CLIP})"}
_DINOV2_INPUT = {"size": 224, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PIXELS_SIDE, _NETWORKS_SIDE = 32, 224
_BATCH = 32


@dataclass(frozen=True)
class Embedder:
    """Gives unit vectors, so that the product of two is their cosine."""

    name: EmbedderName
    fingerprint: str
    _of_pixels: Callable[[torch.Tensor], torch.Tensor]
    _of_texts: Callable[[Sequence[str]], torch.Tensor] | None
    _batcher: Batcher

    def pictures(self, pixels: torch.Tensor) -> torch.Tensor:
        """One vector for each 3 x side x side picture, under any leading dimensions."""
        flat = pixels.flatten(0, -4)
        vectors = self._batcher.map("embedding", len(flat), lambda r: self._of_pixels(flat[r]))
        return functional.normalize(vectors, dim=1).reshape(*pixels.shape[:-3], -1)

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        if self._of_texts is None:
            raise InputError(
                f"The embedder {self.name} cannot embed a caption.",
                "Use --embedder clip, or options that compare pictures only.",
            )
        return functional.normalize(self._of_texts(texts), dim=1)


def load_embedder(name: EmbedderName, runtime: Runtime) -> Embedder:
    side = _PIXELS_SIDE if name == "pixels" else _NETWORKS_SIDE
    batcher = PictureBatcher(min(_BATCH, runtime.largest_batch), side, runtime)
    if name == "pixels":
        return Embedder(name, digest(name), _centred_pixels, None, batcher)
    remedy = (
        f"Check the connection to huggingface.co, or use {_ALTERNATIVES[name]} "
        "or --embedder pixels (no download)."
    )
    with loading(f"the embedder {name} ({CLIP if name == 'clip' else DINOV2})", remedy):
        return _clip(runtime, batcher) if name == "clip" else _dinov2(runtime, batcher)


def _clip(runtime: Runtime, batcher: Batcher) -> Embedder:
    import open_clip

    # Without this file open_clip would go on to a pickle.
    hf_hub_download(CLIP, "open_clip_model.safetensors")
    model = open_clip.create_model_from_pretrained(
        f"hf-hub:{CLIP}", force_quick_gelu=True, device=runtime.device, return_transform=False
    )
    model.eval().requires_grad_(False)
    tokenizer = open_clip.SimpleTokenizer(context_length=model.context_length)

    def of_texts(texts: Sequence[str]) -> torch.Tensor:
        return torch.as_tensor(model.encode_text(tokenizer(list(texts)).to(runtime.device)))

    of_pixels = partial(_through, model.encode_image, model.visual.preprocess_cfg)
    return Embedder("clip", weights_digest(model), of_pixels, of_texts, batcher)


def _dinov2(runtime: Runtime, batcher: Batcher) -> Embedder:
    from transformers import Dinov2Model

    model = complete_model(Dinov2Model, DINOV2).to(runtime.device)
    of_pixels = partial(_through, lambda pixels: model(pixels).pooler_output, _DINOV2_INPUT)
    return Embedder("dinov2", weights_digest(model), of_pixels, None, batcher)


def _centred_pixels(pixels: torch.Tensor) -> torch.Tensor:
    """Less each colour's mean, or any two pictures of one hue would pass for copies."""
    # Apple's GPUs pool only by whole factors.
    uneven = any(side % _PIXELS_SIDE for side in pixels.shape[2:])
    small = functional.adaptive_avg_pool2d(pixels.cpu() if uneven else pixels, _PIXELS_SIDE)
    small = small.to(pixels.device)
    return (small - small.mean(dim=(2, 3), keepdim=True)).flatten(1)


def _through(network: Any, wanted: Mapping[str, Any], pixels: torch.Tensor) -> torch.Tensor:
    """`wanted` has the size, mean and std of the network's input."""
    resized = functional.interpolate(pixels, wanted["size"], mode="bicubic", antialias=True)
    return torch.as_tensor(network(normalize(resized.clamp(0, 1), wanted["mean"], wanted["std"])))
