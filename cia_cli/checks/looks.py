"""What pictures look like, apart from any model: colour, edges, sharpness and layout."""

import torch
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.base.arrays import Floats

LARGEST_SIDE = 256


def looks(pixels: torch.Tensor) -> list[Floats]:
    """A group of numbers for each of the four."""
    chroma = pixels.amax(dim=0) - pixels.amin(dim=0)
    colour = torch.cat([pixels.mean(dim=(1, 2)), pixels.std(dim=(1, 2)), chroma.mean()[None]])
    edges = torch.stack([pixels.diff(n, dim).abs().mean() for n in (1, 2, 4) for dim in (1, 2)])
    logs = (edges + 1e-4).log()
    # Ratios of fine to coarse detail show blur, noise and compression, whatever the subject.
    sharpness = logs[2:] - logs[:-2]
    layout = adaptive_avg_pool2d(pixels, 4).flatten()
    return [group.double().numpy() for group in (colour, logs, sharpness, layout)]
