import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.stream import held
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.signals import moments, products
from cia_cli.signals.cached import Signals
from cia_cli.signals.passes import Passes
from cia_cli.signals.products import cosines
from tests.samples import CPU, random_records

LAYERS = ("conv1", "conv2", "dense1", "dense2", "output")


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


def fast(architecture, start, ends, records, whiten, batch_size=2):
    network, runtime = build(architecture, start, CPU), Runtime(CPU.device, batch_size)
    passes = Passes(network, runtime)
    return cosines(passes, records, start, [held(end) for end in ends], whiten).double()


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
    measured = fast(architecture, start, ends, records, False, batch_size)
    torch.testing.assert_close(measured, expected, rtol=1e-4, atol=1e-6)


def inverse_root(rows, damping, block):
    covariance = rows.T @ rows / len(rows)
    ridge = damping * covariance.diagonal().mean() * torch.eye(len(covariance))
    parts = torch.arange(len(covariance)).tensor_split(-(-len(covariance) // block))
    values, vectors = torch.linalg.eigh(
        torch.block_diag(*(covariance[p][:, p] for p in parts)) + ridge
    )
    return vectors / values.sqrt() @ vectors.T


@pytest.mark.parametrize("block", [2048, 100])
def test_whitened_cosines_equal_those_of_whole_matrices(block, monkeypatch):
    monkeypatch.setattr(moments, "_WIDEST_BLOCK", block)
    architecture, start, ends, records = setting("cnn", (1, 8, 8))

    def matrices(weights):
        return {n: weights[f"{n}.weight"].movedim(1, -1).flatten(1).double() for n in LAYERS}

    updates = [matrices({key: start[key] - end[key] for key in start}) for end in ends]
    each = [matrices(gradient) for gradient in gradients(architecture, start, records)]
    for name in LAYERS:
        for update in updates:
            update[name] /= update[name].norm()
        right = inverse_root(torch.cat([update[name] for update in updates]), 1e-3, block)
        left = inverse_root(torch.cat([(u[name] @ right).T for u in updates]), 1e-2, block)
        for one in (*updates, *each):
            one[name] = left @ one[name] @ right
    measured = fast(architecture, start, ends, records, True)
    torch.testing.assert_close(measured, angles(each, updates), rtol=1e-3, atol=1e-6)


def test_updates_taken_in_blocks_give_the_same_cosines(monkeypatch):
    at_once = fast(*setting("mlp", (1, 8, 8)), False)
    monkeypatch.setattr(products, "_MOST_STACKED", 1)
    torch.testing.assert_close(fast(*setting("mlp", (1, 8, 8)), False), at_once)


@pytest.mark.parametrize("whiten", [False, True])
def test_an_update_that_changes_nothing_has_cosine_zero(whiten):
    architecture, start, ends, records = setting("mlp", (1, 8, 8))
    measured = fast(
        architecture,
        start,
        [start, start | {"output.weight": ends[0]["output.weight"]}],
        records,
        whiten,
    )
    assert not measured[:, 0].any()
    assert (measured[:, 1].abs() > 0).all()
    assert not fast(architecture, start, [start], records, whiten).any()


def test_cached_cosines_are_not_reused_for_other_updates_or_another_metric(tmp_path):
    architecture, start, ends, records = setting("mlp", (1, 8, 8))
    signals = Signals(architecture, CPU, Cache(tmp_path))
    for chosen, whiten in [(ends, False), (ends[::-1], False), (ends, True), (ends[:2], True)] * 2:
        cached = signals.cosines(start, [held(end) for end in chosen], records, whiten)
        expected = fast(architecture, start, chosen, records, whiten)
        torch.testing.assert_close(torch.tensor(cached), expected, rtol=1e-3, atol=1e-7)
