"""Crops that share their convolutions, against the same crops one by one."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from cia_cli.base.references import named_by_user
from cia_cli.core.records import Records
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals.passes import Passes
from cia_cli.signals.viewed import Viewed
from cia_cli.signals.windows import Cuts
from cia_cli.training.augmentation import possible_views
from tests.samples import CPU


class Functional(nn.Module):
    """As tutorials write it, with a stride, a scaling of its own and a layer used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, (2, 3), (2, 1), groups=2)
        self.norm, self.pool, self.last = nn.BatchNorm2d(4), nn.MaxPool2d(2, 2), nn.Linear(12, 3)
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))

    def forward(self, x):
        x = self.pool(functional.relu(self.norm(self.first((x - self.mean) / 0.3)), inplace=True))
        return self.last(self.pool(self.second(x).tanh()).reshape(x.size(0), -1))


class Placed(nn.Module):
    """It adds something to each place, and then uses its input again."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 3, 1), nn.Linear(3 * 16 * 18, 3)
        self.register_buffer("places", torch.randn(16, 18))

    def forward(self, x):
        y = self.first(x)
        y += self.places
        return self.last((y.relu() + x).flatten(1))


def layers(*first):
    width = nn.Sequential(*first)(torch.zeros(1, 3, 16, 18)).numel()
    return lambda: nn.Sequential(*first, nn.Flatten(), nn.Linear(width, 3))


NETWORKS = {
    "functional": Functional,
    "placed": Placed,
    "padded": layers(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3, padding="same")),
    "reflected": layers(nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect")),
    "dilated": layers(nn.Conv2d(3, 2, 2, 2), nn.Conv2d(2, 2, 2, dilation=2), nn.AvgPool2d(2)),
    "rounded up": layers(nn.Conv2d(3, 2, 2), nn.MaxPool2d(2, ceil_mode=True)),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("wanted", [-2, 0])
def test_each_crop_has_the_gradient_that_it_has_alone(name, wanted):
    torch.manual_seed(0)
    records = Records(torch.randint(256, (3, 3, 16, 18), dtype=torch.uint8), torch.arange(3))
    network, crops = (
        NETWORKS[name]().eval().requires_grad_(),
        possible_views("crop-flip", records, 0),
    )
    tensor, passes = (
        list(dict(network.named_parameters()))[wanted],
        Passes.of(network, records, CPU),
    )

    def gradients(views):
        def built(batch):
            return torch.cat([each.built() for each in batch.gradients(tensor)])

        pairs = Viewed.in_all(records, dict(enumerate(views)))
        places, parts = zip(*passes.over(pairs, [tensor], built), strict=True)
        return pairs.sharing, torch.cat(parts)[np.concatenate(places).argsort()]

    (sharing, found), (alone, expected) = gradients(crops), gradients(c.__call__ for c in crops)
    assert (sharing, alone) == (50, 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    few = gradients(crops[::7])[1]
    torch.testing.assert_close(few, expected.unflatten(0, (3, 50))[:, ::7].flatten(0, 1))


def test_the_crops_are_cut_out_only_after_the_convolutions(monkeypatch):
    records = Records(torch.randint(256, (2, 3, 16, 18), dtype=torch.uint8), torch.arange(2))
    pairs = Viewed.in_all(records, dict(enumerate(possible_views("crop-flip", records, 0))))
    cut_out, sizes = Cuts.cut_out, []
    monkeypatch.setattr(Cuts, "cut_out", lambda cuts: sizes.append(cuts.size) or cut_out(cuts))
    architecture = choose_architecture(named_by_user(f"{__name__}:Functional"), records.shape, 3)
    network = build(architecture, initial_weights(architecture, 0, CPU), CPU).requires_grad_(False)
    network(pairs.batch(np.arange(100), CPU.device)[1].inputs)
    assert sizes == [(1, 3)]
