"""The gate on epsilon passes only where that epsilon holds."""

import pytest
import torch

import cia_cli
from tests.handover.recordings import Loop, changing
from tests.samples import QUICK

PRIVATE = {"defence.dp-sgd.epsilon": 2, "training.learning_rate": 0.01}


def privacy(audit):
    (status,) = {each.status for each in audit.premises if each.name == "privacy"}
    return status, audit.gate[0].outcome


@pytest.mark.parametrize(
    ("settings", "limit", "vouch", "expected"),
    [
        ({}, 8, "privacy", ("failed", "not judged")),
        (PRIVATE, 8, (), ("known", "within")),
        (PRIVATE, 1, (), ("known", "above")),
        (PRIVATE | {"seed": 0}, 8, (), ("open", "not judged")),
    ],
    ids=["no defence", "secret noise", "a weaker promise", "seeded noise"],
)
def test_a_run_that_cia_trained(data, settings, limit, vouch, expected):
    settings = QUICK | {"data.source": str(data), "federation.rounds": 1} | settings
    audit = cia_cli.audit(
        settings=settings, only="loss", fail_above={"epsilon": limit}, vouch=vouch
    )
    assert privacy(audit) == expected


def test_a_recording_passes_if_it_is_vouched_for_and_shows_noise():
    loop = Loop(sent=changing(lambda change: change + 0.05 * torch.randn_like(change)), rounds=1)
    how = {"limits": {"epsilon": 8}, "only": "loss"}
    noisy, plain = loop.record("noisy"), Loop(rounds=1).record("plain")
    assert privacy(loop.audit(noisy, **how)) == ("open", "not judged")
    assert privacy(loop.audit(noisy, **how, vouch="privacy")) == ("vouched", "within")
    assert privacy(loop.audit(plain, **how, vouch="privacy")) == ("failed", "not judged")


def test_privacy_is_listed_only_with_a_gate_or_a_claim(run):
    assert "privacy" not in {each.name for each in cia_cli.audit(run, only="loss").premises}
