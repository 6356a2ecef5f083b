"""The untrained parts of the testbed's pipeline, in Stable Diffusion's own classes."""

from itertools import product
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from cia_cli.diffusion.testbed.pictures import SIDE

# As in Stable Diffusion, a token holds far fewer numbers than a latent: it can recall a picture
# that the model knows, but not describe a new one.
_WIDTH = 16
_TOKENS = 8
_DAMPING = 0.1
_END = "</w>"
_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdgjklmnrsvz", "aeiou")]
NAMES = [first + second for first, second in product(_SYLLABLES, repeat=2)]
"""Made-up words of one token each. A picture's caption is "a photo of a" and its own word."""


def untrained_pipeline() -> Any:
    tokenizer = small_tokenizer()
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=_WIDTH,
            intermediate_size=2 * _WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=_TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    # At full strength, random layers drown a word's own embedding in what all captions share.
    for layer in text_encoder.encoder.layers:
        layer.self_attn.out_proj.weight.data *= _DAMPING
        layer.mlp.fc2.weight.data *= _DAMPING
    vae = AutoencoderKL(
        block_out_channels=(16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        mid_block_add_attention=False,
        norm_num_groups=4,
        sample_size=SIDE,
    )
    _start_near_linear(vae)
    unet = UNet2DConditionModel(
        sample_size=SIDE // 4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    scheduler = DDIMScheduler(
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
    return StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def _start_near_linear(vae: Any) -> None:
    """From the default start, a minute of training leaves the autoencoder blind to colour."""
    for name, layer in vae.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            ends_a_residual = name.endswith("conv2")
            torch.nn.init.orthogonal_(layer.weight, gain=0 if ends_a_residual else 1)


def small_tokenizer() -> Any:
    """CLIP's tokenizer with a vocabulary of letters, the template's words and `NAMES`."""
    merges = [("p", "h"), ("ph", "o"), ("pho", "t"), ("phot", "o" + _END), ("o", "f" + _END)]
    merges += [(syllable[0], syllable[1] + end) for syllable in _SYLLABLES for end in ("", _END)]
    merges += [(name[:2], name[2:] + _END) for name in NAMES]
    letters = [letter + end for end in ("", _END) for letter in sorted(ByteLevel.alphabet())]
    tokens = [*letters, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=_TOKENS)
