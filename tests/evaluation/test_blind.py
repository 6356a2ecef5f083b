import numpy as np
import pytest
import torch

from cia_cli.base.progress import silent
from cia_cli.checks.blind import blind_control, cross_validated_auc
from cia_cli.diffusion.pictures import find_pictures
from tests.diffusion import small


def pictures(name, count, seed, transform=lambda pixels: pixels):
    return find_pictures([small.write_pictures(name, count, seed, False, transform)], silent)


@pytest.mark.parametrize(
    "transform",
    [
        lambda pixels: pixels * 0.8,
        lambda pixels: pixels.mean(dim=1, keepdim=True).lerp(pixels, 0.6),
        lambda pixels: (pixels * 16).round() / 16,
        lambda pixels: torch.nn.functional.interpolate(pixels, scale_factor=2),
    ],
    ids=["darker", "paler", "coarser", "larger"],
)
def test_sets_from_two_sources_are_found_out(transform):
    control = blind_control(pictures("a", 30, 0), pictures("b", 30, 1, transform), small.SIDE)
    assert control.sets_differ
    assert control.auc.value > 0.85


def test_sets_from_one_source_are_at_chance():
    control = blind_control(pictures("a", 60, 0), pictures("b", 40, 1), small.SIDE)
    assert control.sets_differ is False
    assert control.auc.low < 0.5 < control.auc.high


def test_the_interval_holds_chance_about_as_often_as_it_says():
    rng = np.random.default_rng(0)
    figures = [cross_validated_auc([rng.normal(size=(40, 6))], 17) for _ in range(200)]
    assert sum(figure.low > 0.5 for figure in figures) <= 10
    assert sum(figure.high < 0.5 for figure in figures) <= 10


def test_records_that_tie_are_not_told_apart_by_their_order():
    for seed in range(8):
        few_values = np.random.default_rng(seed).integers(2, size=(600, 1)).astype(float)
        figure = cross_validated_auc([few_values], 300)
        assert figure.low <= 0.5


def test_too_few_pictures_give_no_figure():
    control = blind_control(pictures("a", 4, 0), pictures("b", 9, 1), small.SIDE)
    assert (control.auc, control.sets_differ) == (None, None)
