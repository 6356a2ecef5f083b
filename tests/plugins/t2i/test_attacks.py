"""Every attack where it must succeed, and where it must be at chance."""

import pytest
import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler

from benchmarks.t2i_cifar import MODEL, unpack
from benchmarks.t2i_null import chance_of, write_unseen
from cia_cli import t2i
from cia_cli.base.errors import InputError
from cia_cli.diffusion.embedders import load_embedder
from cia_plugins.t2i import PiaOptions, SecMiOptions, register_attacks, ti_ga
from cia_plugins.t2i.denoising import pia, secmi
from tests.diffusion import small

# Those that need a base are in tests/workflows/test_fine_tunes.py.
METHODS = [spec.name for spec in register_attacks() if spec.needs_reference is not True]
SETTINGS = small.QUICK | {
    "t2i.ti-ga.inversion_steps": 50,
    "t2i.ti-ga.iterations": 0,
    "t2i.ti-ga.learning_rate": 0.02,
    "t2i.ti-ga.sampling_steps": 3,
    "t2i.mofit.steps": 5,
    # So short a training leaves the model too rough for the published strides of 10.
    "t2i.secmi.strides": 2,
    "t2i.secmi.stride": 100,
}
UNSEEN = 24


def folders(base):
    return base / "members", base / "non-members"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    testbed, scratch = small.memorising_testbed(), tmp_path_factory.mktemp("attacks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        patch.delenv("CIA_RUNS", raising=False)
        members, non_members = folders(testbed / "calibration")
        t2i.calibrate(testbed / "model", non_members, members, settings=SETTINGS)
        write_unseen(testbed, scratch, UNSEEN)
        return {
            "held out": t2i.evaluate(*folders(testbed / "evaluation")),
            "unseen": t2i.evaluate(*folders(scratch)),
            "inferred": t2i.infer(
                folders(testbed / "evaluation"), calibration="runs/t2i/calibration-1"
            ),
        }


def result(document, method):
    return next(one for one in document.methods if one.method == method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_it_finds_the_members_of_a_model_that_memorised(results, method):
    assert result(results["held out"], method).auc.value >= 0.8


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_it_is_at_chance_where_the_model_saw_neither_set(results, method):
    found = result(results["unseen"], method)
    assert chance_of(found.auc.value, UNSEEN) > 0.05 / len(METHODS)
    assert method == "paper-rule" or found.tnr.high >= 0.95


@pytest.mark.slow
def test_the_blind_control_is_at_chance_on_the_testbed(results):
    assert results["held out"].blind.sets_differ is False


@pytest.mark.slow
def test_infer_gives_the_verdicts_that_evaluate_counts(results):
    flagged = [image.verdict == "member" for image in results["inferred"].images]
    measured = result(results["held out"], "ti-ga")
    assert sum(flagged[:8]) / 8 == measured.tpr.value >= 0.5
    assert sum(flagged[8:]) / 8 == 1 - measured.tnr.value
    assert results["inferred"].set.verdict == "member"


def test_only_the_papers_setting_searches_by_default():
    parse = register_attacks()[0].parse_options
    given = {}, {"setting": "paper"}, {"setting": "paper", "iterations": 1}
    assert [parse(each).iterations for each in given] == [0, 3, 1]


def test_the_token_that_is_saved_is_the_fittest():
    target, pixels = small.target(small.model()), small.pixels(1)
    brief = {"inversion_steps": 2, "sampling_steps": 2, "iterations": 3}
    options = register_attacks()[0].parse_options(brief)
    reports = []
    embedder = load_embedder("pixels", target.runtime)
    context = t2i.Context(target, 0, embedder, reports.append)
    with torch.no_grad():
        (found,) = ti_ga.ti_ga(context, [t2i.Query(pixels[0], "")], options)
        pictures = t2i.generate(
            target, found.token[None], target.noise(options.images, 0, "ti-ga"), 2
        )
    fitness = [float(status.values) for status in reports if status.measure == "fitness"]
    assert fitness == sorted(fitness)
    assert fitness[-1] > fitness[0]
    again = (embedder.pictures(pictures) @ embedder.pictures(pixels)[0]).mean()
    assert float(again) == pytest.approx(fitness[-1], abs=1e-4)


@torch.no_grad()
def test_pia_and_secmi_are_what_diffusers_schedulers_compute():
    target, pixels = small.target(small.model("ddpm")), small.pixels(1)
    unet, clean = target.pipeline.unet, 2 * pixels - 1
    context, queries = t2i.Context(target, 0), [t2i.Query(pixels[0], "")]

    own = unet(clean, 0).sample
    noisy = target.pipeline.scheduler.add_noise(clean, own, torch.tensor(200))
    expected = ((unet(noisy, 200).sample - own) ** 4).sum() ** 0.25
    assert pia(context, queries, PiaOptions())[0].score == pytest.approx(-float(expected))

    down = DDIMScheduler(clip_sample=False)
    up = DDIMInverseScheduler(clip_sample=False)
    down.set_timesteps(100)
    up.set_timesteps(100)
    path = [clean]
    for t in range(0, 110, 10):
        path.append(up.step(unet(path[-1], t).sample, t + 10, path[-1]).prev_sample)
    returned = down.step(unet(path[-1], 110).sample, 110, path[-1]).prev_sample
    expected = (returned - path[-2]).square().sum()
    score = secmi(context, queries, SecMiOptions())[0].score
    assert score == pytest.approx(-float(expected), rel=1e-2)


def test_a_published_ddpm_denoises_real_pictures(real_data, tmp_path):
    """Its AUC takes minutes, and is in benchmarks/t2i_cifar.py."""
    folder = unpack(real_data / "cifar10-lossless-sample/train.parquet", tmp_path / "cifar", 2)
    try:
        found = t2i.infer([folder], model=MODEL, method="loss")
    except InputError as error:
        pytest.skip(error.cause)
    assert all(-0.1 < image.score < -0.005 for image in found.images)
