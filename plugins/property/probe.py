"""Estimates the share of the others' records that have the property, from a dense layer's change.

That change is D = E'A and its bias's is b = E'1, where a record has a row of errors in E and one
of inputs in A. The few records that the model gets wrong make up nearly all of both. Whitened
inputs are about orthogonal, so G = D S^-1 D' is about E'E, and b'G^-1 D / b'G^-1 b is the mean
input with every record given an equal say. A linear probe for the property then reads that mean.

The probe and the covariance S come from the attacker's records at this round's model. One that is
a few rounds old loses most of the signal, since the inputs drift further than the property shifts.
"""

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor, nn

from cia_cli.plugin import Floats, Observation, PropertyContext

_MOST_LAYERS, _FEWEST_ROWS, _MOST_ENTRIES = 2, 16, 2**23
# Of its records with the property, and of those without.
_FEWEST_OWN, _MOST_OWN, _AT_ONCE = 96, 512, 128
_NEAREST = 9
_RIDGE, _ROW_FLOOR, _LEAST_GAP, _TINY = 1e-3, 0.1, 0.05, 1e-30


class Probe:
    """Fitted on the `inputs` that the attacker's records give that `layer`."""

    def __init__(self, layer: str, inputs: Tensor, has_property: Tensor) -> None:
        self._layer, self._mean = layer, inputs.mean(dim=0)
        self._inputs = inputs - self._mean
        gram = (self._inputs @ self._inputs.T).double()
        damping = gram.trace() / inputs.shape[1] + _TINY
        lower = torch.linalg.cholesky(gram + damping * torch.eye(len(gram)))
        inverse = self._inverse = torch.cholesky_inverse(lower)
        targets = has_property.double() - has_property.double().mean()
        coefficients = self._coefficients = inverse @ targets
        # What it would say of each record if that were left out. The mean is fitted on it too.
        left_out = targets - coefficients / (inverse.diagonal() - 1 / (damping * len(gram)))

        def levels(values: Tensor) -> tuple[float, float, float]:
            """The probe's mean without the property, its rise, and its variance."""
            variance, without = map(float, torch.var_mean(values[~has_property], correction=0))
            return without, max(float(values[has_property].mean()) - without, _LEAST_GAP), variance

        # On new records, and on its own.
        self._levels = {False: levels(left_out), True: levels(gram @ coefficients)}

    def shares(self, observation: Observation, own: bool) -> list[float]:
        """By the probe's mean, and by its mean square, in which a single record shows.

        `own` says that the change came from the attacker's records.
        """
        bias = observation.change(f"{self._layer}.bias")
        change = observation.change(f"{self._layer}.weight") - bias[:, None] * self._mean
        size = change.norm().clamp_min(_TINY)
        change, bias = change / size, (bias / size).double()
        products = (change @ self._inputs.T).double()
        gram = (change @ change.T).double() - products @ self._inverse @ products.T
        lengths = gram.diagonal().clamp_min(0).sqrt()
        ridge = _RIDGE * (lengths + _ROW_FLOOR * lengths.mean()).square() + _TINY
        without, rise, variance = self._levels[own]
        both = torch.stack([bias, (products @ self._coefficients - without * bias) / rise], dim=1)
        moments = both.T @ torch.linalg.solve(gram + ridge.diag(), both)
        mean, square = map(float, (moments[1] / moments[0, 0]).nan_to_num(0, 0, 0))
        return [mean, square - variance / rise**2]


@torch.no_grad()
def probes(context: PropertyContext, observation: Observation, records: int) -> list[Probe]:
    """For the largest dense layers. The more `records` a change holds, the more it fits them on."""
    network, flags = context.network(observation.model), context.own_has_property
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
        and {f"{name}.weight", f"{name}.bias"} <= {*context.tensors}
        and layer.out_features >= _FEWEST_ROWS
        and layer.weight.numel() <= _MOST_ENTRIES
    }
    names = sorted(layers, key=lambda name: -layers[name].weight.numel())[:_MOST_LAYERS]
    seen: dict[nn.Module, list[Tensor]] = {layers[name]: [] for name in names}
    for layer in seen:
        layer.register_forward_pre_hook(lambda layer, given: seen[layer].append(given[0].cpu()))
    most = int(np.clip(1.5 * records, _FEWEST_OWN, _MOST_OWN))
    rows = np.concatenate([np.flatnonzero(flags == side)[:most] for side in (True, False)])
    for batch in context.own_data[rows].batches(_AT_ONCE) if names else ():
        context.losses(network, batch)
    # A layer that meets a record in many positions has too many rows to tell apart.
    plain = (n for n in names if {each.ndim for each in seen[layers[n]]} == {2})
    inputs = {name: torch.cat(seen[layers[name]]) for name in plain}
    has_property = torch.from_numpy(flags[rows])
    return [Probe(n, each, has_property) for n, each in inputs.items() if len(each) == len(rows)]


def log_odds(seen: Floats, rehearsed: Floats) -> Floats:
    """From shares, rounds x estimates. `rehearsed` takes turns without the property and with it."""
    without, having = rehearsed[::2], rehearsed[1::2]
    rise = np.maximum((having - without).mean(axis=0), 0)
    # The estimates drift as the model learns, so each round is held against the nearest rehearsals.
    middles = uniform_filter1d((without + having) / 2, _NEAREST, axis=0)
    seen = seen - middles[np.arange(len(seen)) * len(middles) // len(seen)]
    # Its own records fit the probe too well to show how much the others' vary.
    variance = np.maximum(seen.var(axis=0), (without.var(axis=0) + having.var(axis=0)) / 2)
    # An estimate that lies far from both of its expected values is not to be trusted.
    variance = np.maximum(variance, np.square(seen).mean(axis=0) - np.square(rise / 2))
    return np.asarray((seen * rise / (variance + _TINY)).sum(axis=1))
