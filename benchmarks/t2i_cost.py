"""What one picture costs on Stable Diffusion 1.5's architecture, with random weights and a LoRA.

`write DIR` saves the model. `run DIR` counts the operations of the default method and of ti-ga,
and runs the default once.
"""

import os
import sys
import time
from pathlib import Path

import diffusers
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.utils import save_image

from benchmarks.tables import peak_gigabytes
from cia_cli import t2i
from cia_cli.diffusion.testbed.parts import small_tokenizer
from cia_plugins.t2i import TiGaOptions, WeightChangeOptions, register_attacks

TEXT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}


def parts() -> tuple[torch.nn.Module, ...]:
    return (
        diffusers.AutoencoderKL(**VAE),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT)),
        diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
    )


def write(folder: Path) -> None:
    (vae, encoder, unet), tokenizer = parts(), small_tokenizer()
    tokenizer.model_max_length = 77
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = diffusers.PNDMScheduler(**betas, steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipeline.save_pretrained(folder / "model")
    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    config = LoraConfig(r=16, lora_alpha=2, target_modules=layers, init_lora_weights=False)
    get_peft_model(unet, config).save_pretrained(folder / "lora")
    save_image(torch.rand(3, 512, 512), folder / "query.png")


def counted() -> None:
    """Each kind of step is counted once, on tensors that hold no values."""
    with torch.device("meta"), sdpa_kernel(SDPBackend.MATH):
        vae, _, unet = (part.requires_grad_(False) for part in parts())
        latents, states = torch.zeros(1, 4, 64, 64), torch.zeros(1, 77, 768, requires_grad=True)
        steps = {
            "encode": lambda: vae.encode(torch.zeros(1, 3, 512, 512)),
            "decode": lambda: vae.decode(latents),
            "denoise": lambda: unet(latents, 0, states.detach()),
            "invert": lambda: unet(latents, 0, states).sample.sum().backward(),
        }
        each = {}
        for name, step in steps.items():
            with FlopCounterMode(display=False) as counter:
                step()
            each[name] = counter.get_total_flops() / 1e12
    print("TFLOP:", {name: round(value, 2) for name, value in each.items()})
    specs = {spec.name: spec for spec in register_attacks()}
    for name, options in (
        ("weight-change", WeightChangeOptions()),
        ("ti-ga", TiGaOptions(iterations=0)),
        ("ti-ga", TiGaOptions(iterations=3)),
    ):
        # A step of generation is guided, and so takes two of the denoiser's.
        generate = 2 * each["denoise"] + each["decode"] / TiGaOptions().sampling_steps
        costs, work = each | {"generate": generate}, specs[name].work(options)
        total = each["encode"] + sum(costs[kind] * count for kind, count in work.items())
        print(f"{name} {work}: {total:.1f} TFLOP")


def run(folder: Path) -> None:
    os.environ["CIA_RUNS"] = str(folder / f"runs-{time.time():.0f}")
    started = time.process_time()
    found = t2i.infer(
        folder / "query.png", model=folder / "model", lora=folder / "lora", progress=print
    )
    print(
        f"{found.method}: {time.process_time() - started:.0f} s, {peak_gigabytes():.1f} GB at most"
    )
    counted()


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](Path(sys.argv[2]))
