"""What differs on a GPU, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cia_cli import InputError
from cia_cli.base import runtime
from cia_cli.core.records import Records
from cia_cli.signals.gradients import gradient_norms, losses_and_norms
from cia_cli.signals.passes import Passes
from tests.samples import CPU


class Reader(nn.Module):
    """Its recurrent layer has no rule, or is frozen, so torch's own kernel runs."""

    def __init__(self, frozen):
        super().__init__()
        self.first, self.last, self.with_cudnn = nn.Linear(3, 3), nn.Linear(2, 2), []
        self.recurrent = nn.LSTM(3, 4, proj_size=2, batch_first=True).requires_grad_(not frozen)

    def forward(self, inputs):
        self.with_cudnn.append(torch.backends.cudnn.enabled)
        return self.last(self.recurrent(self.first(inputs))[0][:, -1])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_recurrent_layer_avoids_cudnn_in_evaluation_mode_alone(frozen):
    network, records = Reader(frozen), Records(torch.randn(3, 5, 3), torch.tensor([0, 1, 0]))
    assert gradient_norms(Passes.of(network.eval(), records, CPU), records).all()
    assert set(network.with_cudnn) == {False}
    network.with_cudnn.clear()
    losses_and_norms(network.train(), records)
    assert set(network.with_cudnn) == {True}


@pytest.mark.parametrize(
    ("message", "raised", "words"),
    [
        ("CUDA error: no kernel image is available", InputError, r"GTX 1080.* 6\.1.*device=cpu"),
        ("CUDA out of memory", RuntimeError, "out of memory"),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_gets_a_hint(monkeypatch, message, raised, words):
    def launch(*_, **__):
        raise RuntimeError(message)

    state = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(runtime, "process_state", lambda: state)
    monkeypatch.setattr(torch, "ones", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    with pytest.raises(raised, match=words):
        runtime.Runtime.create()
