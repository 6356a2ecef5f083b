import pytest
import torch
from torch import nn

from cia_cli.core.records import Records
from cia_cli.signals.own_moments import fix_statistics, live_statistics
from cia_cli.signals.viewed import Viewed
from tests.samples import CPU


@pytest.mark.parametrize("kind", ["trained", "frozen", "kept by the clients", "not tracked"])
def test_statistics_are_the_batchs_unless_they_are_frozen(kind):
    layer = nn.BatchNorm1d(3, track_running_stats=kind != "not tracked")
    network, batch = nn.Sequential(layer).eval(), Records.unlabelled(torch.randn(128, 3) * 2 + 5)
    if kind in ("trained", "frozen"):
        layer.running_mean += 1
    later = {name: each + (kind == "trained") for name, each in network.state_dict().items()}
    stored = network(batch.inputs)

    live = live_statistics(network, network.state_dict(), [later])
    fix_statistics(network, live, Viewed.in_all(batch), CPU)

    standard = (batch.inputs - batch.inputs.mean(dim=0)) / batch.inputs.std(dim=0)
    expected = stored if kind == "frozen" else standard
    torch.testing.assert_close(network(batch.inputs[:2]), expected[:2], atol=1e-4, rtol=1e-4)


def test_many_records_give_the_mean_of_their_batches_statistics():
    layer, values = nn.BatchNorm1d(3), torch.randn(3, 128, 3) * 2 + torch.arange(3)[:, None, None]
    own = Viewed.in_all(Records.unlabelled(values.flatten(0, 1)))
    fix_statistics(nn.Sequential(layer), ["0"], own, CPU)
    torch.testing.assert_close(layer.running_mean, values.mean(dim=(0, 1)))
    torch.testing.assert_close(layer.running_var, values.var(dim=1).mean(dim=0))
