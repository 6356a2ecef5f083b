"""A LoRA gives the model that was trained, in every layout, or is refused."""

from pathlib import Path

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from cia_cli.base.errors import InputError
from cia_cli.diffusion.reference import Reference
from cia_cli.diffusion.weights import merged_weights, plain_weights
from tests.diffusion import small
from tests.diffusion.small import predicted

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")
BLOCK = "down_blocks.0.attentions.0.transformer_blocks.0"


def make_lora(kind, folder):
    """A LoRA as diffusers' training scripts save it, and what the model then predicts."""
    trained = small.of_kind(kind)
    pipeline, layers = trained.pipeline, {}
    for name, modules in (("unet", ["to_q", "to_v"]), ("text_encoder", ["v_proj"])):
        part = getattr(pipeline, name)
        part.add_adapter(
            LoraConfig(r=2, lora_alpha=2, target_modules=modules, init_lora_weights=False)
        )
        weights = diffusers.utils.convert_state_dict_to_diffusers(get_peft_model_state_dict(part))
        layers[f"{name}_lora_layers"] = weights
    type(pipeline).save_lora_weights(folder, **layers)
    return folder / "pytorch_lora_weights.safetensors", predicted(trained)


@pytest.mark.parametrize("kind", ["sd1", "xl"])
def test_a_lora_gives_the_model_that_it_was_saved_from(kind, tmp_path):
    file, expected = make_lora(kind, tmp_path)
    base, adapted = small.of_kind(kind), small.target(small.model(kind), lora=file)
    torch.testing.assert_close(predicted(adapted), expected)
    assert (predicted(base) - expected).abs().max() > 1e-3
    assert adapted.fingerprint != base.fingerprint


def test_a_lora_in_kohyas_form_is_scaled_by_its_alpha(tmp_path):
    block = "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_v"
    layers = {"unet": block, "te": "text_model.encoder.layers.0.self_attn.out_proj"}
    down, up = small.pixels(1)[0, :2, 0].contiguous(), small.pixels(1)[0, 1:, 5].T.contiguous()
    parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
    tensors = {
        f"lora_{owner}_{layer.replace('.', '_')}.{part}": tensor.clone()
        for owner, layer in layers.items()
        for part, tensor in parts.items()
    }
    save_file(tensors, tmp_path / "kohya.safetensors")
    by_hand = small.of_kind("sd1")
    by_hand.pipeline.unet.get_submodule(block).weight += up @ down / 2
    by_hand.pipeline.text_encoder.encoder.layers[0].self_attn.out_proj.weight += up @ down / 2
    adapted = small.target(small.model(), lora=tmp_path / "kohya.safetensors")
    torch.testing.assert_close(predicted(adapted), predicted(by_hand), atol=1e-4, rtol=0)


@pytest.mark.parametrize("misnamed", ["", "mid_block"])
def test_a_lora_that_does_not_wholly_fit_is_refused(misnamed, tmp_path):
    file, _ = make_lora("sd1", tmp_path)
    save_file({f"other.{k}" if misnamed in k else k: w for k, w in load_file(file).items()}, file)
    with pytest.raises(InputError, match="LoRA"):
        small.target(small.model(), lora=file)


def test_a_lora_given_as_the_model_is_pointed_to_its_flag(tmp_path):
    with pytest.raises(InputError, match="--lora"):
        small.target(make_lora("sd1", tmp_path)[0])


def kohya(change, extra):
    """A file with another rank and alpha for each layer, and the model that it stands for."""
    by_hand, tensors, generator = small.of_kind("sd1"), {}, torch.Generator().manual_seed(0)
    layers = {
        f"{BLOCK}.attn1.to_q": (2, 8),
        f"{BLOCK}.attn1.to_v": (4, 1),
        f"{BLOCK}.attn2.to_v": (2, 1),
    }
    layers |= {f"{BLOCK}.ff.net.2": (4, 16), "down_blocks.0.resnets.0.conv1": (2, 3)}
    for name, (rank, alpha) in layers.items():
        weight = by_hand.pipeline.unet.get_submodule(name).weight
        down = torch.randn(rank, *weight.shape[1:], generator=generator) / 8
        up = torch.randn(len(weight), rank, *[1] * (weight.ndim - 2), generator=generator) / 8
        parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0 * alpha)}
        parts |= extra(weight)
        tensors |= {f"lora_unet_{name.replace('.', '_')}.{k}": v for k, v in parts.items()}
        added = weight + alpha / rank * (up.flatten(1) @ down.flatten(1)).view_as(weight)
        weight.copy_(change(added, parts))
    save_file(tensors, "kohya.safetensors")
    return "kohya.safetensors", predicted(by_hand)


def test_each_of_kohyas_layers_has_its_own_alpha():
    file, expected = kohya(lambda weight, _: weight, lambda _: {})
    torch.testing.assert_close(
        predicted(small.target(small.model(), file)), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dora_has_its_lengths_and_can_be_switched_off(axis):
    def lengths(weight):
        return weight.square().sum([a for a in range(weight.ndim) if a != axis], True).sqrt()

    file, expected = kohya(
        lambda weight, parts: weight * parts["dora_scale"] / lengths(weight),
        lambda weight: {"dora_scale": 1.5 * lengths(weight)},
    )
    target = small.target(small.model(), file)
    torch.testing.assert_close(predicted(target), expected, atol=1e-4, rtol=0)
    with Reference(target, target.before_lora).in_place():
        assert predicted(target).equal(predicted(small.of_kind("sd1")))


@pytest.mark.parametrize(
    ("kind", "layout", "more"),
    [
        ("ddpm", "peft", {"use_rslora": True}),
        ("sd1", "peft", {"use_dora": True}),
        ("sd1", "save_lora_adapter", {"alpha_pattern": {"to_v": 1}, "rank_pattern": {"conv1": 4}}),
    ],
)
def test_pefts_layouts_give_the_model_that_was_saved(kind, layout, more):
    trained = small.of_kind(kind)
    layers = ["to_q", "to_v", "conv1"]
    config = LoraConfig(r=2, lora_alpha=6, target_modules=layers, init_lora_weights=False, **more)
    if layout == "peft":
        get_peft_model(trained.pipeline.unet, config).save_pretrained("adapter")
    else:
        trained.pipeline.unet.add_adapter(config)
        trained.pipeline.unet.save_lora_adapter("adapter")
    loaded, by_merging = small.target(small.model(kind), "adapter"), small.of_kind(kind)
    torch.testing.assert_close(predicted(loaded), predicted(trained))

    parameters = plain_weights(by_merging.pipeline)
    for name, weights in merged_weights(loaded.pipeline):
        parameters[name].copy_(weights)
    torch.testing.assert_close(predicted(by_merging), predicted(trained), atol=1e-4, rtol=0)
    if layout == "peft":
        Path("adapter/adapter_config.json").unlink()
        with pytest.raises(InputError, match=r"adapter_config\.json"):
            small.target(small.model(kind), "adapter")


@pytest.mark.parametrize("key", ["hada_w1_a", "diff_b", "lora_mid.weight"])
def test_what_is_no_lora_is_not_dropped(key):
    file, _ = kohya(lambda weight, _: weight, lambda _: {key: torch.ones(2)})
    with pytest.raises(InputError, match=f"{key} is no part"):
        small.target(small.model(), file)
