"""Small models in the real classes and formats, and pictures to go with them."""

import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from cia_cli import t2i
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.hub import quieten_libraries
from cia_cli.diffusion.loading import load_target
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.testbed.parts import small_tokenizer
from tests.diffusion import flows

SIDE = 16
# A large vocabulary would be most of the time that a command takes.
NAMES = ("kumo", "bali")
QUICK = {
    "t2i.ti-ga.inversion_steps": 3,
    "t2i.ti-ga.iterations": 1,
    "t2i.ti-ga.candidates": 2,
    "t2i.ti-ga.images": 2,
    "t2i.ti-ga.sampling_steps": 2,
    "t2i.caption.sampling_steps": 2,
    "t2i.lofit.noises": 1,
    "t2i.mofit.steps": 2,
}
QUICK_FLAGS = [word for key, value in QUICK.items() for word in ("--set", f"{key}={value}")]

# Outlives a test, so that each model is made once in a process.
_store = tempfile.TemporaryDirectory(prefix="cia-small-models-")
STORE = Path(_store.name)


def target(model, lora=None, runtime=None, **options):
    runtime = runtime or Runtime(torch.device("cpu"), 128)
    return load_target(str(model), lora and str(lora), PipelineOptions(**options), runtime)


def of_kind(kind, lora=None, **options):
    """A target that is the caller's to change. Copying one is quicker than reading it."""
    if lora or options:
        return target(model(kind), lora, **flows.OPTIONS.get(kind, {}) | options)
    return copy.deepcopy(_plain(kind))


@cache
def _plain(kind):
    return target(model(kind), **flows.OPTIONS.get(kind, {}))


def pixels(count, seed=0, side=SIDE):
    """Smooth random pictures."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, side, mode="bilinear")


def write_pictures(folder, count, seed=0, captions=True, transform=lambda pixels: pixels):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number, one in enumerate(transform(pixels(count, seed))):
        array = np.uint8((255 * one).round().permute(1, 2, 0))
        Image.fromarray(array).save(folder / f"{number:03}.png")
        if captions:
            (folder / f"{number:03}.txt").write_text(f"a photo of {number}")
    return folder


@cache
def model(kind="sd1", seed=0, names=NAMES):
    """The folder of an untrained pipeline: sd1, sd2 (v-prediction), xl, ddpm, or a flow."""
    quieten_libraries()
    folder = STORE / f"{kind}-{seed}-{len(names)}"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        made = flows.pipeline(kind) if kind in flows.KINDS else _pipeline(kind, names)
        made.save_pretrained(folder)
    if kind != "ddpm":
        (folder / "cia.json").write_text('{"embedder": "pixels"}')
    return folder


@cache
def memorising_testbed():
    """A testbed that trains in seconds, and knows its few members by heart."""
    settings = {
        "testbed.members": 16,
        "testbed.calibration_non_members": 30,
        "testbed.steps": 300,
        "testbed.autoencoder_steps": 120,
    }
    return Path(t2i.make_testbed(settings=settings, out=STORE / "testbed").testbed)


@cache
def clip():
    folder = STORE / "clip"
    folder.mkdir()
    layout = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 24, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 77, "width": 8, "heads": 2, "layers": 1},
    }
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": layout}))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**layout).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def predicted(target):
    return target.predict_noise(target.noise(2, 0, "test"), 300, ["a photo", ""])


def put_in_hub_cache(cache_folder, name, source):
    repository = cache_folder / f"models--{name.replace('/', '--')}"
    commit = "0" * 40
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


def _pipeline(kind, names):
    blocks = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
    if kind == "ddpm":
        unet = diffusers.UNet2DModel(
            sample_size=SIDE,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            **blocks,
        )
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    tokenizer = small_tokenizer(names)
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        projection_dim=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    sizes_and_pooled = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 24,
    }
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIDE // 2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16 + 24 if kind == "xl" else 16,
        attention_head_dim=2,
        use_linear_projection=kind != "sd1",
        **blocks,
        **(sizes_and_pooled if kind == "xl" else {}),
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        scaling_factor=2.0,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    betas["steps_offset"] = 1
    encoder = transformers.CLIPTextModel(text)
    if kind == "xl":
        wider = transformers.CLIPTextConfig(**text.to_dict() | {"hidden_size": 24})
        second = transformers.CLIPTextModelWithProjection(wider)
        scheduler = diffusers.EulerDiscreteScheduler(**betas)
        return diffusers.StableDiffusionXLPipeline(
            vae, encoder, second, tokenizer, small_tokenizer(names), unet, scheduler
        )
    scheduler = diffusers.PNDMScheduler(**betas, skip_prk_steps=True)
    if kind == "sd2":
        scheduler = diffusers.DDIMScheduler(
            **betas, prediction_type="v_prediction", clip_sample=False
        )
    return diffusers.StableDiffusionPipeline(
        vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
