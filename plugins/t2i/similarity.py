"""Pixel measures of pairs of pictures, batched on the device. Tests hold them to scikit-image."""

import torch
from torch.nn import functional

_WINDOW = 7
_LUMINANCE_FLOOR, _CONTRAST_FLOOR = 0.01**2, 0.03**2
# Identical pictures would have an infinite PSNR. This caps it at 100 dB.
_LEAST_ERROR = 1e-10


def pixel_measures(first: torch.Tensor, second: torch.Tensor) -> dict[str, torch.Tensor]:
    """`mse`, `psnr` and `ssim` of each row of `first` with the same row of `second`."""
    mse = (first - second).square().flatten(1).mean(dim=1)
    psnr = -10 * mse.clamp(min=_LEAST_ERROR).log10()
    return {"mse": mse, "psnr": psnr, "ssim": _ssim(first, second)}


def _ssim(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    def local_mean(values: torch.Tensor) -> torch.Tensor:
        columns = functional.avg_pool2d(values, (_WINDOW, 1), stride=1)
        return functional.avg_pool2d(columns, (1, _WINDOW), stride=1)

    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    unbiased = _WINDOW**2 / (_WINDOW**2 - 1)
    covariance = unbiased * (local_mean(x * y) - product)
    variances = unbiased * (local_mean(x.square() + y.square()) - squares)
    luminance = (2 * product + _LUMINANCE_FLOOR) / (squares + _LUMINANCE_FLOOR)
    structure = (2 * covariance + _CONTRAST_FLOOR) / (variances + _CONTRAST_FLOOR)
    return (luminance * structure).flatten(1).mean(dim=1)
