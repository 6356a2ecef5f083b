"""Writes a small pipeline as one file, under the key names of the original Stable Diffusion."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file

_UNET = [
    (r"^time_embedding.linear_1", "time_embed.0"),
    (r"^time_embedding.linear_2", "time_embed.2"),
    (r"^add_embedding.linear_1", "label_emb.0.0"),
    (r"^add_embedding.linear_2", "label_emb.0.2"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"(resnets.\d).norm1", r"\1.in_layers.0"),
    (r"(resnets.\d).conv1", r"\1.in_layers.2"),
    (r"(resnets.\d).norm2", r"\1.out_layers.0"),
    (r"(resnets.\d).conv2", r"\1.out_layers.3"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
    (r"^down_blocks.0.resnets.0", "input_blocks.1.0"),
    (r"^down_blocks.0.attentions.0", "input_blocks.1.1"),
    (r"^down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    (r"^down_blocks.1.resnets.0", "input_blocks.3.0"),
    (r"^mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"^mid_block.attentions.0", "middle_block.1"),
    (r"^up_blocks.(\d).resnets.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0"),
    (r"^up_blocks.1.attentions.(\d)", lambda m: f"output_blocks.{2 + int(m[1])}.1"),
    (r"^up_blocks.0.upsamplers.0", "output_blocks.1.1"),
]
_VAE = [
    (r"conv_norm_out", "norm_out"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"down_blocks.(\d).resnets", r"down.\1.block"),
    (r"down_blocks.(\d).downsamplers.0", r"down.\1.downsample"),
    (r"up_blocks.(\d).resnets", lambda m: f"up.{1 - int(m[1])}.block"),
    (r"up_blocks.0.upsamplers.0", "up.1.upsample"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block.attentions.0", "mid.attn_1"),
    (r"group_norm", "norm"),
    (r"to_([qkv])\.", r"\1."),
    (r"to_out.0", "proj_out"),
]
_OPEN_CLIP = [
    (r"^text_model.", ""),
    (r"embeddings.position_embedding.weight", "positional_embedding"),
    (r"embeddings.token_embedding", "token_embedding"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"self_attn", "attn"),
]
_LORA_LAYERS = {"flux": "double_blocks_0_img_attn_proj"}


def lora(metadata=None, more=(), path="style.safetensors", kind="sd1"):
    """Writes a LoRA of one layer, in kohya's names."""
    layer = _LORA_LAYERS.get(kind, "down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_v")
    tensors = {"lora_down.weight": torch.ones(1, 16) / 9, "lora_up.weight": torch.eye(16)[:, :1]}
    tensors = {f"lora_unet_{layer}.{key}": each.contiguous() for key, each in tensors.items()}
    Path(path).parent.mkdir(exist_ok=True)
    save_file(tensors | dict(more), path, metadata)
    return path


def write_checkpoint(pipeline, kind, path, marks=(), metadata=None):
    tensors = _renamed(pipeline.unet, _UNET, "model.diffusion_model.")
    for key, tensor in _renamed(pipeline.vae, _VAE, "first_stage_model.").items():
        is_convolution = "attn_1" in key and tensor.ndim == 2
        tensors[key] = tensor[:, :, None, None] if is_convolution else tensor
    if kind == "sd2":
        tensors |= _open_clip(pipeline.text_encoder, "cond_stage_model.model.")
    else:
        owner = "conditioner.embedders.0" if kind == "xl" else "cond_stage_model"
        tensors |= _renamed(pipeline.text_encoder, [], f"{owner}.transformer.text_model.")
    if kind == "xl":
        tensors |= _open_clip(pipeline.text_encoder_2, "conditioner.embedders.1.model.")
    tensors |= {mark: torch.empty(0) for mark in marks}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, metadata)
    return path


def _renamed(module, rules, prefix):
    tensors = {}
    for key, tensor in module.state_dict().items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        tensors[prefix + key] = tensor
    return tensors


def _open_clip(encoder, prefix):
    tensors = _renamed(encoder, _OPEN_CLIP, prefix)
    for key in [key for key in tensors if "q_proj" in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        tensors[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if f"{prefix}text_projection.weight" in tensors:
        tensors[f"{prefix}text_projection"] = tensors.pop(f"{prefix}text_projection.weight").T
    return tensors
