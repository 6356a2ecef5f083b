import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals.cached import Signals
from cia_cli.signals.gradients import gradient_norms
from cia_cli.signals.passes import Passes
from cia_cli.tasks.plain import Classification
from tests.samples import CPU, random_records


def autograd_norms(network, records):
    network = network.double()
    layers = [layer for layer in network if list(layer.parameters())]
    norms = []
    for record in records.batches(1):
        network.zero_grad()
        logits = network(record.inputs.double())
        torch.nn.functional.cross_entropy(logits, record.labels).backward()
        norms.append([torch.cat([p.grad.flatten() for p in x.parameters()]).norm() for x in layers])
    return torch.tensor(norms)


def network_for(name, shape, seed=0):
    architecture = choose_architecture(name, shape, 4)
    return build(architecture, initial_weights(architecture, seed, CPU), CPU)


@given(
    name=st.sampled_from(["cnn", "mlp"]),
    shape=st.sampled_from([(1, 8, 8), (3, 32, 32), (3, 19, 16), (1, 5, 20)]),
    batch_size=st.integers(1, 6),
    seed=st.integers(0, 100),
)
def test_gradient_norms_equal_plain_autograd(name, shape, batch_size, seed):
    network, records = network_for(name, shape, seed), random_records(5, shape, seed=seed)
    fast = gradient_norms(Passes.of(network, records, Runtime(CPU.device, batch_size)), records)
    torch.testing.assert_close(fast, autograd_norms(network, records), rtol=1e-4, atol=0)


def test_gradient_norms_of_well_known_records_do_not_round_to_zero():
    network, records = network_for("mlp", (1, 8, 8)), random_records(6, (1, 8, 8))
    records.labels[:] = 0
    with torch.no_grad():
        network.output.bias[0] = 120
    norms = gradient_norms(Passes.of(network, records, CPU), records)
    assert 0 < norms.min() <= norms.max() < 1e-45
    assert len(norms[:, 0].unique()) == 6


@given(st.lists(st.floats(-200, 200), min_size=2, max_size=6))
def test_losses_and_margins_equal_exact_arithmetic(values):
    logits, label = torch.tensor([values], dtype=torch.float64), torch.tensor([0])
    with mpmath.workdps(400):
        p = mpmath.exp(values[0]) / sum(map(mpmath.exp, values))
        loss, margin = float(-mpmath.log(p)), float(mpmath.log(p / (1 - p)))
    assert Classification().precise_losses(logits, label).item() == pytest.approx(
        loss, rel=1e-9, abs=0
    )
    assert Classification().margins(logits, label).item() == pytest.approx(margin, abs=1e-9)


def test_the_papers_cnn_has_its_940_362_parameters():
    weights = initial_weights(choose_architecture("cnn", (3, 32, 32), 10), 0, CPU)
    assert sum(tensor.numel() for tensor in weights.values()) == 940_362


def test_cached_signals_are_not_reused_for_other_weights_or_records(tmp_path):
    architecture = choose_architecture("mlp", (1, 8, 8), 4)
    weights, records = initial_weights(architecture, 0, CPU), random_records(9, (1, 8, 8))
    nudged = weights | {"output.bias": weights["output.bias"] + torch.tensor([1e-3, 0, 0, 0])}
    relabelled = type(records)(records.stored, (records.labels + 1) % 4)
    cases = [
        (weights, records),
        (nudged, records),
        (weights, records[torch.arange(9).flip(0)]),
        (weights, relabelled),
        (weights, random_records(9, (1, 8, 8), seed=1)),
    ]
    shared = Signals(architecture, CPU, Cache(tmp_path / "shared"))
    for number, case in enumerate(cases * 2):
        fresh = Signals(architecture, CPU, Cache(tmp_path / str(number)))
        for signal in (Signals.losses, Signals.gradient_norms):
            np.testing.assert_allclose(signal(shared, *case), signal(fresh, *case), rtol=1e-5)
