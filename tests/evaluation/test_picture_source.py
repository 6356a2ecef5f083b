"""How often the check of the source refuses, on tiles of photographs."""

from functools import cache

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from cia_cli.checks.looks import looks
from cia_cli.diffusion.testbed.pictures import embedded_pictures
from cia_cli.pictures.source import Source

OTHERS = {
    "blurred": lambda pixels: gaussian_blur(pixels, 3),
    "sketched": lambda pixels: (
        (pixels.mean(1, True).diff(dim=3, append=pixels[:, :1, :, -1:]).abs() < 0.1)
        .float()
        .expand(-1, 3, -1, -1)
    ),
    "dull": lambda pixels: pixels.lerp(torch.tensor(0.5), 0.4),
}


@cache
def described(change=None):
    pixels = embedded_pictures()[:400] / 255
    return [looks(each) for each in (OTHERS[change](pixels) if change else pixels)]


def passes(known, count, change, trials):
    rng, shares = np.random.default_rng(0), []
    for _ in range(trials):
        rows = rng.permutation(400)
        source = Source([described()[row] for row in rows[:known]])
        shares.append(source.holds([[described(change)[row]] for row in rows[-count:]]).mean())
    return np.mean(shares)


@pytest.mark.parametrize(("known", "count", "trials"), [(19, 1, 300), (19, 4, 100), (100, 30, 60)])
def test_at_most_a_twentieth_from_the_same_source_is_refused(known, count, trials):
    assert passes(known, count, None, trials) >= 0.95


@pytest.mark.parametrize("change", OTHERS)
def test_sets_from_another_source_are_refused(change):
    assert passes(100, 4, change, 40) <= 0.05
