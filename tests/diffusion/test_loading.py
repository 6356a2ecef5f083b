import json
import shutil

import diffusers
import pytest
import torch
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from cia_cli.base.errors import InputError
from tests.diffusion import small
from tests.diffusion.checkpoints import write_checkpoint


def predicted(target):
    noisy = target.noise(2, 0, "test")
    return target.predict_noise(noisy, 300, ["a photo", ""])


@pytest.mark.parametrize("kind", ["sd1", "sd2", "xl"])
def test_a_single_file_is_the_same_model_as_its_folder(kind, tmp_path):
    folder = small.target(small.model(kind))
    file = write_checkpoint(folder.pipeline, kind, tmp_path / "model.safetensors")
    single = small.target(file, config=str(small.model(kind, seed=1)))
    assert single.fingerprint == folder.fingerprint
    assert torch.equal(predicted(single), predicted(folder))


@pytest.mark.parametrize(
    ("marks", "metadata", "options"),
    [
        (["v_pred"], None, {}),
        ([], {"modelspec.prediction_type": "v"}, {}),
        ([], None, {"prediction": "v_prediction"}),
    ],
)
def test_a_single_file_can_be_v_prediction(marks, metadata, options, tmp_path):
    folder = small.target(small.model())
    file = write_checkpoint(folder.pipeline, "sd1", tmp_path / "v.safetensors", marks, metadata)
    single = small.target(file, config=str(small.model()), **options)
    assert (folder.prediction, single.prediction) == ("epsilon", "v_prediction")
    assert single.fingerprint != folder.fingerprint


def test_a_zero_terminal_snr_mark_changes_the_schedule(tmp_path):
    folder = small.target(small.model())
    file = write_checkpoint(folder.pipeline, "sd1", tmp_path / "v.safetensors", ["v_pred", "ztsnr"])
    assert small.target(file, config=str(small.model())).alpha_bar(999) == 0 < folder.alpha_bar(999)


def test_an_unmarked_sd2_file_must_be_told_what_it_predicts(tmp_path):
    pipeline = small.target(small.model("sd2")).pipeline
    with pytest.raises(InputError, match=r"model\.prediction"):
        small.target(write_checkpoint(pipeline, "sd2", tmp_path / "model.safetensors"))


def test_the_fingerprint_follows_the_weights_and_not_the_place(tmp_path):
    moved = shutil.copytree(small.model(), tmp_path / "moved")
    fingerprint = small.target(small.model()).fingerprint
    assert small.target(moved).fingerprint == fingerprint
    assert small.target(small.model(seed=1)).fingerprint != fingerprint
    assert small.target(moved, guidance=2).fingerprint != fingerprint


def test_a_half_precision_variant_loads_by_name(tmp_path):
    pipeline = small.target(small.model()).pipeline.to(torch.float16)
    pipeline.save_pretrained(tmp_path / "half", variant="fp16")
    loaded = small.target(tmp_path / "half", variant="fp16")
    expected = predicted(small.target(small.model()))
    torch.testing.assert_close(predicted(loaded), expected, atol=0.02, rtol=0)


def test_pickles_are_never_read(tmp_path, monkeypatch):
    pipeline = small.target(small.model("ddpm")).pipeline
    pipeline.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    torch.save({}, tmp_path / "model.ckpt")
    shutil.copy(tmp_path / "model.ckpt", tmp_path / "disguised.safetensors")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was read"))
    for name in ("pickled", "model.ckpt", "disguised.safetensors"):
        with pytest.raises(InputError, match="safetensors"):
            small.target(tmp_path / name)
    for name in ("model.ckpt", "disguised.safetensors"):
        with pytest.raises(InputError, match="safetensors"):
            small.target(small.model(), lora=tmp_path / name)


def test_other_pipelines_and_missing_paths_are_named(tmp_path):
    (tmp_path / "flux").mkdir()
    (tmp_path / "flux/model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(InputError, match="it is a FluxPipeline"):
        small.target(tmp_path / "flux")
    with pytest.raises(InputError, match="no such file or folder"):
        small.target(tmp_path / "absent")


@pytest.mark.parametrize("part", ["text_encoder", "unet", "vae"])
def test_a_part_that_lacks_weights_is_not_filled_in_at_random(part, tmp_path):
    folder = shutil.copytree(small.model(), tmp_path / "model")
    (file,) = (folder / part).glob("*.safetensors")
    save_file(dict(sorted(load_file(file).items())[1:]), file)
    with pytest.raises(InputError, match="lacks"):
        small.target(folder)


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    folder = shutil.copytree(small.model(), tmp_path / "model")
    (folder / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(InputError, match="no vocabulary"):
        small.target(folder)


def test_code_in_a_models_folder_is_not_run(tmp_path):
    folder = shutil.copytree(small.model(), tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"unet": ["own", "Net"]}))
    (folder / "unet/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match="Cannot load"):
        small.target(folder)
    assert not (tmp_path / "ran").exists()


def make_lora(kind, folder):
    """A LoRA as diffusers' training scripts save it, and what the model then predicts."""
    trained = small.target(small.model(kind))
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
    base, adapted = small.target(small.model(kind)), small.target(small.model(kind), lora=file)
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
    by_hand = small.target(small.model())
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
