"""DP-SGD's norms are found without holding a gradient for each record of a batch."""

import pytest
import torch
from torch import nn

from cia_cli.base.batching import Peak
from cia_cli.core.records import Records
from cia_cli.models.architecture import TASK_TAG
from cia_cli.signals.gradients import losses_and_norms
from cia_cli.training.steps import batch_loss
from tests.samples import CPU

WORDS, WIDTH, COUNT = 2000, 256, 32


class Text(nn.Module):
    """Only the part that is named trains. `bare` is a tensor that no layer's rule covers."""

    def __init__(self, trained):
        super().__init__()
        self.table, self.dense = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH))
        self.bare, self.output = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Linear(WIDTH, 2)
        for name, each in self.named_parameters():
            each.requires_grad_(name.startswith(trained))

    def forward(self, tokens):
        words = self.table(tokens)
        return self.output(((self.dense(words) + self.adapter(words)) @ self.bare / 16).mean(dim=1))


@pytest.mark.parametrize("trained", ["table", "dense", "adapter", "bare"])
def test_the_norms_are_right_and_take_far_less_memory_than_the_gradients(trained):
    with CPU.seeded(0):
        network = Text(trained).train()
        batch = Records(torch.randint(WORDS, (COUNT, 3)), torch.randint(2, (COUNT,)))
    vars(network)[TASK_TAG] = "classification"
    tensors = [each for each in network.parameters() if each.requires_grad]
    with Peak() as peak:
        _, norms = losses_and_norms(network, batch)
    assert peak.bytes < COUNT * sum(each.nbytes for each in tensors) / 4
    for record, norm in zip(batch.batches(1), norms, strict=True):
        gradients = torch.autograd.grad(batch_loss(network, record), tensors)
        torch.testing.assert_close(norm, nn.utils.get_total_norm(gradients), rtol=1e-4, atol=0)
