"""The batched sampler and inversion, against diffusers' own pipelines and one picture at a time."""

import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

from cia_cli.base.errors import CiaError
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion.batching import PictureBatcher
from cia_cli.diffusion.prompts import TEMPLATE, TOKEN
from cia_cli.t2i import generate, invert
from tests.diffusion import small
from tests.samples import CPU

KINDS = ["sd1", "sd2", "xl"]


def by_the_pipeline(target, prompt, noise):
    target.pipeline.scheduler = target.scheduler
    return target.pipeline(prompt, latents=noise[None], num_inference_steps=4, output_type="pt")[0][
        0
    ]


def inverted(target, pixels, steps=4):
    *_, (tokens, _) = invert(target, pixels, steps, 5e-3, seed=0)
    return tokens


@pytest.mark.parametrize("kind", KINDS)
def test_generation_is_the_pipelines(kind):
    target = small.of_kind(kind)
    noises = target.noise(2, 0, "test")
    pictures = generate(target, ["a photo of a kumo", "of"], noises, 4)
    for prompt, row, column in (("a photo of a kumo", 0, 1), ("of", 1, 0)):
        expected = by_the_pipeline(target, prompt, noises[column])
        torch.testing.assert_close(pictures[row, column], expected, atol=1e-3, rtol=0)
    assert (pictures[0] - pictures[1]).abs().max() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_token_generates_the_same_through_load_textual_inversion(kind):
    target = small.of_kind(kind)
    tokens, noise = inverted(target, small.pixels(2)), target.noise(1, 0, "test")
    pictures = generate(target, tokens, noise, 4)
    pipeline, saved = target.pipeline, target.prompter.as_saved(tokens[1])
    if kind == "xl":
        for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
            parts = {n: getattr(pipeline, n + suffix) for n in ("tokenizer", "text_encoder")}
            pipeline.load_textual_inversion(saved[key], token=TOKEN, **parts)
    else:
        pipeline.load_textual_inversion(saved)
    expected = by_the_pipeline(target, f"{TEMPLATE} {TOKEN}", noise[0])
    torch.testing.assert_close(pictures[1, 0], expected, atol=1e-3, rtol=0)
    assert (pictures[0, 0] - expected).abs().max() > 2e-3


@pytest.mark.parametrize("kind", ["sd1", "xl"])
def test_inverting_together_gives_what_one_by_one_does(kind):
    target, pixels = small.of_kind(kind), small.pixels(3)
    together = inverted(target, pixels)
    alone = torch.cat([inverted(target, one[None]) for one in pixels])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert (together[0] - together[1]).abs().max() > 1e-3


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_a_perfect_output_is_read_as_the_true_noise(prediction):
    target = small.target(small.model(), prediction=prediction)
    (latents, noise), t = target.noise(2, 0, "test")[:, None], torch.tensor(300)
    noisy = target.scheduler.add_noise(latents, noise, t)
    velocity = target.scheduler.get_velocity(latents, noise, t)
    output = {"epsilon": noise, "v_prediction": velocity, "sample": latents}[prediction]
    torch.testing.assert_close(target.add_noise(latents, noise, 300), noisy)
    torch.testing.assert_close(target.wanted(latents, noise, 300), output)
    torch.testing.assert_close(target.as_noise(output, noisy, 300), noise)


def test_running_out_of_memory_shrinks_the_batch_and_changes_nothing():
    target, pixels = small.of_kind("sd1"), small.pixels(5)
    noises = target.noise(1, 0, "test")
    tokens = inverted(target, pixels)
    pictures = generate(target, tokens, noises, 2)

    def only_two_fit(_unet, arguments):
        if len(arguments[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    target.pipeline.unet.register_forward_pre_hook(only_two_fit)
    torch.testing.assert_close(inverted(target, pixels), tokens, atol=1e-4, rtol=0)
    torch.testing.assert_close(generate(target, tokens, noises, 2), pictures, atol=1e-3, rtol=0)
    assert target.batcher.limits["inversion"] == target.batcher.limits["generation"] == 2


def test_memory_that_holds_no_row_is_a_message_and_other_faults_are_not_hidden():
    with pytest.raises(CiaError, match="Memory ran out"):
        PictureBatcher(4, 32, CPU).map("work", 4, lambda rows: torch.empty(2**50))
    with pytest.raises(RuntimeError, match="size"):
        PictureBatcher(4, 32, CPU).map("work", 4, lambda rows: torch.ones(2) + torch.ones(3))


def test_half_precision_is_for_sampling_and_inversion_alone():
    class Half(Runtime):
        half_dtype = torch.bfloat16

    target = small.target(small.model(), runtime=Half(torch.device("cpu"), 8), guidance=1)
    seen = {"unet": set(), "vae": set()}
    pipeline, noise = target.pipeline, target.noise(1, 0, "test")
    for name, layer in (("unet", pipeline.unet.conv_in), ("vae", pipeline.vae.decoder.conv_in)):
        layer.register_forward_hook(lambda _, __, out, name=name: seen[name].add(out.dtype))
    tokens = inverted(target, small.pixels(1))
    pictures = generate(target, tokens, noise, 4)
    assert seen == {"unet": {torch.bfloat16}, "vae": {torch.float32}}
    exact = generate(small.target(small.model(), guidance=1), tokens, noise, 4)
    assert (pictures - exact).abs().mean() < 0.02
    seen["unet"].clear()
    target.predict_noise(noise, 10, [""])
    assert seen["unet"] == {torch.float32}


def test_the_safety_checker_blacks_out_what_is_shown_and_not_what_is_scored(tmp_path):
    plain = small.of_kind("sd1")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision))
    checker.concept_embeds_weights.fill_(-2)
    extractor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    parts = plain.pipeline.components | {"safety_checker": checker, "feature_extractor": extractor}
    type(plain.pipeline)(**parts).save_pretrained(tmp_path / "checked")
    checked, noise = small.target(tmp_path / "checked"), plain.noise(1, 0, "test")
    pictures = generate(checked, ["a"], noise, 2)[0]
    torch.testing.assert_close(pictures, generate(plain, ["a"], noise, 2)[0])
    assert checked.screened(pictures).max() == 0 < plain.screened(pictures).max()
    checked.pipeline.safety_checker.concept_embeds_weights.fill_(2)
    assert torch.equal(checked.screened(pictures), pictures)


def test_batches_follow_the_budget_and_a_picture_that_exceeds_it_is_stopped(monkeypatch):
    def sizes(bytes_each):
        def work(rows):
            return len(torch.zeros(rows.stop - rows.start, bytes_each, dtype=torch.uint8))

        return list(PictureBatcher(8, 512, CPU).each("work", 7, work))

    monkeypatch.setattr(Runtime, "room", 10**12)
    assert sizes(10) == [7]
    monkeypatch.setattr(Runtime, "room", 10**6)
    monkeypatch.setattr("cia_cli.base.runtime._LEAST_ROOM", 0)
    assert sizes(10) == [1, 6]
    assert sizes(2 * 10**5) == [1, 2, 2, 2]
    with pytest.raises(CiaError, match=r"one picture .*runtime\.memory_gb"):
        sizes(2 * 10**6)
