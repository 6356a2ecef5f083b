"""ti-ga's four measures, and their statistics in its three scopes."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn import functional

MEASURES = ("cosine", "mse", "psnr", "ssim")
STATISTICS = ("average", "over")
SCOPES = ("total", "iter", "range")
_RANGE = 5

Values = Mapping[tuple[str, str], torch.Tensor]
"""For each kind of pair and each measure, the value of every pair in one iteration."""
_WINDOW = 7
_LUMINANCE_FLOOR, _CONTRAST_FLOOR = 0.01**2, 0.03**2
# Identical pictures would have an infinite PSNR. This caps it at 100 dB.
_LEAST_ERROR = 1e-10


def measure(
    query: torch.Tensor, query_vector: torch.Tensor, pictures: torch.Tensor, vectors: torch.Tensor
) -> Values:
    """One query's generations are candidates x n. Each meets the query and its n - 1 siblings."""
    one, other = torch.combinations(torch.arange(pictures.shape[1])).T
    between = (vectors[:, one] * vectors[:, other]).sum(dim=-1)
    sides = {
        "query": (pictures, query.expand_as(pictures), vectors @ query_vector),
        "generated": (pictures[:, one], pictures[:, other], between),
    }
    values: dict[tuple[str, str], torch.Tensor] = {}
    for pairs, (first, second, cosines) in sides.items():
        measured = pixel_measures(first.flatten(0, 1), second.flatten(0, 1))
        # Negated, so that higher means member for every measure.
        measured |= {"cosine": cosines.flatten(), "mse": -measured["mse"]}
        values |= {(pairs, name): measured[name].cpu().double() for name in MEASURES}
    return values


def statistics(iterations: Sequence[Values]) -> dict[str, list[float]]:
    """Keyed `pairs.measure.statistic.scope`, with a value for each block of the scope.

    `iterations[0]` is the inverted token's, and joins the first range. `pictures.scope` is the
    number of generations in each block.
    """
    last = len(iterations)
    starts = range(1, max(last, 2), _RANGE)
    blocks = {
        "total": [slice(0, last)],
        "iter": [slice(start, start + 1) for start in range(last)],
        "range": [slice(0 if start == 1 else start, start + _RANGE) for start in starts],
    }
    sizes = [len(one["query", "cosine"]) for one in iterations]
    found = {
        f"pictures.{scope}": [float(sum(sizes[part])) for part in parts]
        for scope, parts in blocks.items()
    }
    for pairs, name in iterations[0]:
        for scope, parts in blocks.items():
            groups = [torch.cat([one[pairs, name] for one in iterations[part]]) for part in parts]
            found[f"{pairs}.{name}.average.{scope}"] = [float(g.mean()) for g in groups]
            found[f"{pairs}.{name}.over.{scope}"] = [float((g > g.mean()).sum()) for g in groups]
    return found


def pixel_measures(first: torch.Tensor, second: torch.Tensor) -> dict[str, torch.Tensor]:
    """`mse`, `psnr` and `ssim` of each pair of rows, on the device and as scikit-image has them."""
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
