import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import metrics

from cia_plugins.t2i.measures import pixel_measures
from tests.diffusion import small


@given(st.integers(0, 99), st.integers(7, 20), st.floats(0.01, 1))
def test_pixel_measures_are_scikit_images(seed, side, unlike):
    first = small.pixels(2, seed, side)
    noise = torch.rand(first.shape, generator=torch.Generator().manual_seed(seed))
    second = first.lerp(noise, unlike)
    measured = pixel_measures(first, second)
    pair = first[1].double().numpy(), second[1].double().numpy()
    assert {name: float(values[1]) for name, values in measured.items()} == pytest.approx(
        {
            "mse": metrics.mean_squared_error(*pair),
            "psnr": metrics.peak_signal_noise_ratio(*pair, data_range=1),
            "ssim": metrics.structural_similarity(*pair, data_range=1, channel_axis=0),
        },
        rel=1e-3,
    )
