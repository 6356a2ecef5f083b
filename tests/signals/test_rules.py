"""Every layer rule against autograd, through every way in which gradients are used."""

import pytest
import torch
from torch import nn

from cia_cli.core.records import Records
from cia_cli.plugin import layer_rule
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.factors import Lookups
from cia_cli.signals.moments import AxisMap

# As many records as positions and as channels, so that no axis can be told by its length.
N = 4


class Calling(nn.Module):
    """Ends in three logits, whatever `call(inputs, *layers)` gives."""

    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, inputs):
        values = self.call(inputs, *self.layers).flatten(1).tanh()
        return values @ torch.arange(values.shape[1] * 3.0).sin().view(-1, 3).to(values)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(5, N))

    def forward(self, inputs):
        return inputs @ self.matrix.T


class Ruled(Projection):
    pass


@layer_rule(Ruled)
def projection(layer, tap, inputs):
    return tap.linear(inputs, layer.matrix, None)


class Doubled(nn.Linear):
    def forward(self, inputs):
        return super().forward(2 * inputs)


def alone(layer):
    return Calling(lambda x, layer: layer(x), layer)


def first(layer):
    return Calling(lambda x, layer: layer(x)[0], layer)


def time_first(x, layer):
    return layer(x.transpose(0, 1)).transpose(0, 1)


def tied_head():
    table, head = nn.Embedding(7, 5, padding_idx=0), nn.Linear(5, 7)
    head.weight = table.weight
    return nn.Sequential(table, head)


def gpt2():
    from transformers.pytorch_utils import Conv1D

    return alone(Conv1D(6, N))


def lora():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return alone(inject_adapter_in_model(config, nn.Sequential(nn.Linear(N, 6))))


def attending(**options):
    def call(x, layer):
        x = x if layer.batch_first else x.transpose(0, 1)
        keys = x[..., : layer.kdim].cos()
        mixed = layer(x, keys, keys, attn_mask=torch.ones(N, N).triu(1) > 0)[0]
        return mixed if layer.batch_first else mixed.transpose(0, 1)

    return Calling(call, nn.MultiheadAttention(N, 2, **options))


def last_state(x, layer):
    given = x[:, 0].expand(4, -1, -1).contiguous()
    return sum(layer(x.transpose(0, 1), (given, given.cos()))[1]).transpose(0, 1)


ROWS, MAPS, VOLUMES, TOKENS = (N, N), (N, 5, 6), (N, 3, 4, 3), (N,)
BY_RULE = {
    "dense": (lambda: alone(nn.Linear(N, 6)), (N,)),
    "sequence": (lambda: alone(nn.Sequential(nn.Linear(N, 6), nn.ReLU(inplace=True))), ROWS),
    "time first": (lambda: Calling(time_first, nn.Linear(N, 6)), ROWS),
    "folded": (lambda: Calling(lambda x, f: f(x.flatten(0, 1)).view(len(x), -1), Ruled()), ROWS),
    "twice": (lambda: Calling(lambda x, f: f(f(x).tanh()), nn.Linear(N, N)), ROWS),
    "one result unused": (lambda: Calling(lambda x, f: (f(x), f(-x))[1], nn.Linear(N, N)), ROWS),
    "gpt-2": (gpt2, ROWS),
    "lora": (lora, ROWS),
    "conv 1": (lambda: alone(nn.Conv1d(N, 3, 2, padding="same", padding_mode="reflect")), ROWS),
    "conv 2": (lambda: alone(nn.Conv2d(N, 3, (3, 2), (2, 1), (1, 2), (1, 2))), MAPS),
    "conv 3": (lambda: alone(nn.Conv3d(N, 3, 2, padding=1, padding_mode="circular")), VOLUMES),
    "dead taps": (lambda: alone(nn.Conv2d(N, 3, 3, 2, 1)), (N, 1, 2)),
    "grouped": (lambda: alone(nn.Conv2d(N, 6, 3, groups=2, bias=False)), MAPS),
    "transposed 1": (lambda: alone(nn.ConvTranspose1d(N, 3, 3, 1, 0, 1, dilation=2)), ROWS),
    "transposed 2": (lambda: alone(nn.ConvTranspose2d(N, 6, 3, 2, 1, 1, groups=2)), MAPS),
    "transposed 3": (lambda: alone(nn.ConvTranspose3d(N, 2, 2, 2)), VOLUMES),
    "encoder": (lambda: alone(nn.TransformerEncoderLayer(N, 2, 8, batch_first=True)), ROWS),
    "attention": (attending, ROWS),
    "narrow keys": (lambda: attending(kdim=3, vdim=3, bias=False, batch_first=True), ROWS),
    "embedding": (lambda: alone(nn.Embedding(7, 5, padding_idx=0)), TOKENS),
    "two lookups": (lambda: Calling(lambda x, f: f(x) * f(6 - x), nn.Embedding(7, 5)), TOKENS),
    "tied head": (lambda: alone(tied_head()), TOKENS),
    "rnn": (lambda: first(nn.RNN(N, 3, nonlinearity="relu", bias=False, batch_first=True)), ROWS),
    "gru": (lambda: first(nn.GRU(N, 3, 2, batch_first=True, bidirectional=True)), ROWS),
    "lstm": (lambda: Calling(last_state, nn.LSTM(N, N, 2, bidirectional=True)), ROWS),
    "layer norm": (lambda: Calling(time_first, nn.LayerNorm(N)), ROWS),
    "rms norm": (lambda: alone(nn.RMSNorm(N)), ROWS),
    "group norm": (lambda: alone(nn.GroupNorm(2, N)), MAPS),
    "instance norm": (lambda: alone(nn.InstanceNorm2d(N, affine=True)), MAPS),
    "batch norm": (lambda: alone(nn.BatchNorm3d(N)), VOLUMES),
}
BY_AUTOGRAD = {
    "no rule": (lambda: alone(Projection()), ROWS),
    "own forward": (lambda: alone(Doubled(N, 3)), ROWS),
    "also used directly": (
        lambda: Calling(lambda x, f: f(x) + f.weight.sum(), nn.Conv2d(N, 3, 3, 2, 1, bias=False)),
        (N, 1, 2),
    ),
    "shared by all records": (
        lambda: Calling(lambda x, f: x + f(torch.arange(N)), nn.Embedding(N, N)),
        ROWS,
    ),
    "records reordered": (
        lambda: Calling(lambda x, f: f(x.flip(0)).flip(0), nn.Linear(N, 3)),
        ROWS,
    ),
}


@pytest.mark.parametrize("case", BY_RULE | BY_AUTOGRAD)
def test_gradients_equal_autograd(case):
    torch.manual_seed(0)
    make, shape = (BY_RULE | BY_AUTOGRAD)[case]
    network = make().double().eval()
    is_text = any(isinstance(layer, nn.Embedding) for layer in network.modules())
    inputs = torch.randn(N, *shape).double()
    inputs = torch.randint(7, (N, *shape)) if is_text and shape == TOKENS else inputs
    records, tensors = Records(inputs, torch.arange(N) % 3), trained_tensors(network)

    forward = Pass(network, tensors, records)

    assert forward.by_rule == (list(tensors) if case in BY_RULE else [])
    torch.testing.assert_close(forward.outputs, network(inputs))
    losses = nn.functional.cross_entropy(network(inputs), records.labels, reduction="none")
    for name, tensor in tensors.items():
        whole = torch.stack([torch.autograd.grad(loss, tensor, None, True)[0] for loss in losses])
        expected = torch.stack([forward.folding(name).matrix(each) for each in whole])
        (gradients,) = (each.scaled(forward.scales) for each in forward.gradients(name))
        torch.testing.assert_close(gradients.built(), expected)
        torch.testing.assert_close(gradients.squared_norms(), whole.flatten(1).square().sum(1))
        updates = torch.randn_like(expected[:3])
        products = torch.einsum("noi,koi->nk", expected, updates)
        torch.testing.assert_close(gradients.products(updates), products)
        left, right = (torch.randn(size, size).double() for size in expected.shape[1:])
        is_table = isinstance(gradients, Lookups)
        mapped = gradients.mapped(AxisMap((left[0] if is_table else left,)), AxisMap((right,)))
        left = left[0].diag() if is_table else left
        torch.testing.assert_close(mapped.built(), left.T @ expected @ right)


def test_taps_that_only_meet_padding_are_dropped():
    network = alone(nn.Conv2d(N, 3, 3, padding=1))
    records = Records(torch.randn(2, N, 1, 1), torch.arange(2))
    assert Pass(network, trained_tensors(network), records).shape("layers.0.weight") == (3, N)
