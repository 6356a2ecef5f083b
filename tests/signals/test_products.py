import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.stream import held
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals import moments
from cia_cli.signals.cached import Signals
from cia_cli.signals.gradients import cosines
from cia_cli.signals.passes import Passes
from cia_cli.signals.whitening import OwnMoments, own_metric
from tests.samples import CPU, random_records


def setting(name, shape, seed=0, clients=3):
    architecture = choose_architecture(name, shape, 4)
    start, *ends = (initial_weights(architecture, seed + n, CPU) for n in range(clients + 1))
    return architecture, start, ends, random_records(5, shape, seed=seed)


def gradients(architecture, start, records):
    network = build(architecture, start, CPU).double()
    for record in records.batches(1):
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(record.inputs.double()), record.labels).backward()
        yield {name: weights.grad.clone() for name, weights in network.named_parameters()}


def angles(gradients, updates):
    rows, columns = (
        torch.stack([torch.cat([each[name].flatten() for name in sorted(each)]) for each in side])
        for side in (gradients, updates)
    )
    return torch.cosine_similarity(rows[:, None].double(), columns[None].double(), dim=2)


def fast(architecture, start, ends, records, batch_size=2):
    network, runtime = build(architecture, start, CPU), Runtime(CPU.device, batch_size)
    passes = Passes.of(network, records, runtime)
    return cosines(passes, records, start, [held(end) for end in ends]).double()


@settings(max_examples=10)
@given(
    name=st.sampled_from(["cnn", "mlp"]),
    shape=st.sampled_from([(1, 8, 8), (3, 32, 32), (3, 19, 16), (1, 5, 20)]),
    batch_size=st.integers(1, 6),
    seed=st.integers(0, 100),
)
def test_cosines_equal_plain_autograd(name, shape, batch_size, seed):
    architecture, start, ends, records = setting(name, shape, seed)
    updates = [{key: start[key] - end[key] for key in start} for end in ends]
    expected = angles(list(gradients(architecture, start, records)), updates)
    measured = fast(architecture, start, ends, records, batch_size)
    torch.testing.assert_close(measured, expected, rtol=1e-4, atol=1e-6)


def inverse_root(rows, damping, block):
    covariance = rows.T @ rows / len(rows)
    ridge = damping * covariance.diagonal().mean() * torch.eye(len(covariance))
    parts = torch.arange(len(covariance)).tensor_split(-(-len(covariance) // block))
    values, vectors = torch.linalg.eigh(
        torch.block_diag(*(covariance[p][:, p] for p in parts)) + ridge
    )
    return vectors / values.sqrt() @ vectors.T


@pytest.mark.parametrize("block", [2048, 10])
def test_a_metric_gives_the_products_of_whitened_matrices(block, monkeypatch):
    monkeypatch.setattr(moments, "_WIDEST_BLOCK", block)
    torch.manual_seed(0)
    errors, inputs = (torch.randn(200, n) @ torch.randn(n, n) for n in (12, 25))
    updates, gradient = torch.randn(3, 12, 25), torch.randn(12, 25)
    own = OwnMoments(moments.Covariance.of(errors), moments.Covariance.of(inputs), None)
    measured = (own_metric(updates, own).filters(updates) * gradient).sum(dim=(1, 2))

    # A metric leaves the mean variance out.
    left, right = (
        inverse_root(rows / rows.square().mean().sqrt(), 2e-3, block) for rows in (errors, inputs)
    )
    expected = ((left @ updates @ right) * (left @ gradient @ right)).sum(dim=(1, 2))
    torch.testing.assert_close(measured, expected, rtol=1e-3, atol=1e-2)


def test_updates_taken_in_blocks_give_the_same_cosines(monkeypatch):
    at_once = fast(*setting("mlp", (1, 8, 8)))
    monkeypatch.setattr("cia_cli.signals.gradients._MOST_STACKED", 1)
    torch.testing.assert_close(fast(*setting("mlp", (1, 8, 8))), at_once)


def test_an_update_that_changes_nothing_has_cosine_zero():
    architecture, start, ends, records = setting("mlp", (1, 8, 8))
    one_layer = start | {"output.weight": ends[0]["output.weight"]}
    measured = fast(architecture, start, [start, one_layer], records)
    assert not measured[:, 0].any()
    assert (measured[:, 1].abs() > 0).all()
    assert not fast(architecture, start, [start], records).any()


def test_cached_cosines_are_not_reused_for_other_updates(tmp_path):
    architecture, start, ends, records = setting("mlp", (1, 8, 8))
    signals = Signals(architecture, CPU, Cache(tmp_path))
    for chosen in [ends, ends[::-1], ends[:2]] * 2:
        cached = signals.cosines(start, [held(end) for end in chosen], records)
        expected = fast(architecture, start, chosen, records)
        torch.testing.assert_close(torch.tensor(cached), expected, rtol=1e-3, atol=1e-7)
