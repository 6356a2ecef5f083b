"""The filters for a random share of an update, against the inverse of its covariance."""

import pytest
import torch

from cia_cli.signals import sampled
from cia_cli.signals.moments import Covariance
from cia_cli.signals.whitening import OwnMoments


def mixed(count, width):
    return torch.randn(count, width) @ (torch.randn(width, width) / width**0.5 + torch.eye(width))


@pytest.fixture
def own():
    torch.manual_seed(0)
    return OwnMoments(Covariance.of(mixed(300, 12)), Covariance.of(mixed(300, 41)), None)


@pytest.mark.parametrize("group", [256, 4])
def test_a_filter_inverts_the_covariance_of_what_was_sent(own, group, monkeypatch):
    monkeypatch.setattr(sampled, "_LARGEST_GROUP", group)
    monkeypatch.setattr(sampled, "_STEPS", 60)
    sent = torch.rand(12, 41) < 0.2
    sent[3] = False
    update, ((rows, outputs), (columns, inputs)) = torch.randn(12, 41) * sent, own.standardised
    whole = torch.kron(outputs.normalised().blocks[0], inputs.normalised().blocks[0])
    among, scales = whole[sent.flatten()][:, sent.flatten()], torch.outer(rows, columns)[sent]
    expected = torch.linalg.solve(among + 0.01 * torch.eye(len(among)), update[sent] * scales)
    (found,) = sampled.filters_of_sampled(update[None], own)
    torch.testing.assert_close(found[sent], expected * scales, atol=1e-3, rtol=1e-3)
    assert not found[~sent].any()


def test_only_a_random_share_counts_as_sampled(own):
    updates = torch.randn(3, 12, 41) ** 5
    assert sampled.is_sampled(updates * (torch.rand(3, 12, 41) < 0.2), own)
    assert not sampled.is_sampled(updates, own)
    assert not sampled.is_sampled(updates * (updates.abs() > updates.abs().quantile(0.8)), own)
    assert not sampled.is_sampled(updates * (torch.arange(41) < 8), own)
