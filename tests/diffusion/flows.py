"""Tiny random pipelines of the flow families, in their real classes."""

import string

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

KINDS = ("sd3", "flux", "qwen")
LENGTH = 20
OPTIONS = {kind: {"resolution": 16, "prompt_length": LENGTH} for kind in KINDS}
# Its template alone is longer than that, in a tokenizer of single letters.
OPTIONS["qwen"] = {"resolution": 16}
_HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}


def settings(kind):
    return {f"model.{key}": value for key, value in OPTIONS.get(kind, {}).items()}


def pipeline(kind):
    return {"sd3": _sd3, "flux": _flux, "qwen": _qwen}[kind]()


def _letters(*endings):
    return [letter + end for end in ("", *endings) for letter in sorted(ByteLevel.alphabet())]


def _clip(kind):
    tokens = [*_letters("</w>"), "of</w>", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [("o", "f</w>")], model_max_length=16)
    config = transformers.CLIPTextConfig(
        **{"vocab_size": len(tokens), "hidden_size": 8, "intermediate_size": 8},
        **{"projection_dim": 8, "num_hidden_layers": 2, "num_attention_heads": 2},
        max_position_embeddings=16,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return kind(config), tokenizer


def _t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁of", "▁photo", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(each, -1.0) for each in pieces], extra_ids=0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), **sizes)
    return transformers.T5EncoderModel(config), tokenizer


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(4, 4),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        mid_block_add_attention=False,
        norm_num_groups=2,
        scaling_factor=1.5,
        shift_factor=0.3,
    )


def _sd3():
    transformer = diffusers.SD3Transformer2DModel(
        **{"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 2, **_HEADS},
        **{"joint_attention_dim": 16, "caption_projection_dim": 16, "pooled_projection_dim": 16},
        pos_embed_max_size=4,
        dual_attention_layers=(0,),
    )
    clips = (each for _ in range(2) for each in _clip(transformers.CLIPTextModelWithProjection))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, _vae(), *clips, *_t5())


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        **{"in_channels": 16, "num_layers": 1, "num_single_layers": 1, **_HEADS},
        **{"joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)},
        guidance_embeds=True,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    encoders = *_clip(transformers.CLIPTextModel), *_t5()
    return diffusers.FluxPipeline(scheduler, _vae(), *encoders, transformer)


def _qwen():
    tokens = [*_letters(), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer({each: n for n, each in enumerate(tokens)}, [])
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    text = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 8}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "patch_size": 2}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    vae = diffusers.AutoencoderKLQwenImage(
        **{"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1},
        temperal_downsample=[False],
        latents_mean=torch.linspace(-0.3, 0.3, 4).tolist(),
        latents_std=torch.linspace(0.5, 2, 4).tolist(),
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        **{"in_channels": 16, "out_channels": 4, "num_layers": 2, **_HEADS},
        joint_attention_dim=16,
        axes_dims_rope=(2, 2, 4),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, tokenizer, transformer)
