"""The parts of the testbed's pipeline, in Stable Diffusion's own classes, and their training."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import mse_loss
from torch.utils._pytree import tree_map

from cia_cli.base.progress import Listener, track
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.families.stable_diffusion import StableDiffusion
from cia_cli.diffusion.families.stable_diffusion_3 import StableDiffusion3
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.tuning import training_draws

SIDE = 32
# As in Stable Diffusion, a token holds far fewer numbers than a latent: it can recall a picture
# that the model knows, but not describe a new one.
_WIDTH = 16
_TOKENS = 8
_DAMPING = 0.1
_END = "</w>"
_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdgjklmnrsvz", "aeiou")]
NAMES = [first + second for first, second in product(_SYLLABLES, repeat=2)]
"""Made-up words of one token each. A picture's caption is "a photo of a" and its own word."""
_BATCH = 32
_LEARNING_RATE = 3e-3
# As in Stable Diffusion's training, which is what gives the empty prompt a meaning.
_CAPTIONS_DROPPED = 0.1


def untrained(flow: bool) -> Family:
    """Stable Diffusion, or for `flow` Stable Diffusion 3 without its T5."""
    if flow:
        return StableDiffusion3(_flow_pipeline(), PipelineOptions(prompt_length=1))
    return StableDiffusion(_unet_pipeline(), PipelineOptions())


def _text_encoder(kind: Any, tokenizer: Any) -> Any:
    layout = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        projection_dim=_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=_TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    text_encoder = kind(layout)
    # At full strength, random layers drown a word's own embedding in what all captions share.
    for layer in getattr(text_encoder, "text_model", text_encoder).encoder.layers:
        layer.self_attn.out_proj.weight.data *= _DAMPING
        layer.mlp.fc2.weight.data *= _DAMPING
    return text_encoder


def _autoencoder() -> Any:
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        mid_block_add_attention=False,
        norm_num_groups=4,
        sample_size=SIDE,
    )
    # From the default start, a minute of training leaves the autoencoder blind to colour.
    for name, layer in vae.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            ends_a_residual = name.endswith("conv2")
            torch.nn.init.orthogonal_(layer.weight, gain=0 if ends_a_residual else 1)
    return vae


def _flow_pipeline() -> Any:
    tokenizer, kind = small_tokenizer(), transformers.CLIPTextModelWithProjection
    first, second = (_text_encoder(kind, tokenizer) for _ in range(2))
    vae = _autoencoder()
    vae.register_to_config(shift_factor=0.0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=SIDE // 4,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=32,
        num_attention_heads=2,
        caption_projection_dim=64,
        joint_attention_dim=2 * _WIDTH,
        pooled_projection_dim=2 * _WIDTH,
        pos_embed_max_size=SIDE // 8,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, vae, first, tokenizer, second, tokenizer, None, None
    )


def _unet_pipeline() -> Any:
    tokenizer = small_tokenizer()
    text_encoder, vae = _text_encoder(transformers.CLIPTextModel, tokenizer), _autoencoder()
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIDE // 4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        # Noise prediction all but ignores the noisiest steps, where only the caption tells
        # which picture it is. A model this small would never learn to read it.
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    return diffusers.StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def small_tokenizer(names: Sequence[str] = NAMES) -> Any:
    """CLIP's tokenizer with a vocabulary of letters, the template's words and the `names`."""
    merges = [("p", "h"), ("ph", "o"), ("pho", "t"), ("phot", "o" + _END), ("o", "f" + _END)]
    merges += [(syllable[0], syllable[1] + end) for syllable in _SYLLABLES for end in ("", _END)]
    merges += [(name[:2], name[2:] + _END) for name in names]
    letters = [letter + end for end in ("", _END) for letter in sorted(ByteLevel.alphabet())]
    tokens = [*letters, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=_TOKENS)


def train_autoencoder(vae: Any, pixels: torch.Tensor, steps: int, progress: Listener) -> None:
    def loss() -> torch.Tensor:
        batch = pixels[torch.randint(len(pixels), (_BATCH // 4,))]
        batch = batch[:, torch.randperm(3)].rot90(int(torch.randint(4, ())), dims=(2, 3))
        batch = batch.contiguous(memory_format=torch.channels_last)
        return mse_loss(vae.decode(vae.encode(batch).latent_dist.mean).sample, batch)

    _fit(vae, loss, steps, "Training the autoencoder", progress)
    with torch.no_grad():
        spread = vae.encode(pixels).latent_dist.mean.std()
    vae.register_to_config(scaling_factor=1 / float(spread))


def train_denoiser(
    family: Family, pixels: torch.Tensor, captions: list[str], steps: int, progress: Listener
) -> None:
    with torch.no_grad():
        latents = family.encode_pictures(pixels)
        texts = family.encode_prompts([*captions, ""], pixels.device)

    def loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (_BATCH,)).to(pixels.device)
        dropped = torch.rand(_BATCH, device=pixels.device) < _CAPTIONS_DROPPED
        text = tree_map(lambda each: each[rows.masked_fill(dropped, len(captions))], texts)
        return family.losses(latents[rows], *training_draws(family, latents[rows]), text).mean()

    _fit(family.denoiser, loss, steps, "Training the denoiser", progress)


def _fit(
    model: Any, loss: Callable[[], torch.Tensor], steps: int, task: str, progress: Listener
) -> None:
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _LEARNING_RATE, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in track(range(steps), task, steps, progress):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()
    model.to(memory_format=torch.contiguous_format)
