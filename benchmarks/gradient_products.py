"""Times the products of records' gradients with updates against Opacus and `torch.func.vmap`.

    python -m benchmarks.gradient_products [resnet18 distilgpt2 cnn] [--updates N]

Each gives the cosine of every record's gradient with every update, over all the parameters. The
weights and the records are random, since no time depends on their values. A peer is timed on one
batch, at the better of two sizes and with or without cia's fast products. Only cia's time includes
making the updates ready.
"""

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from opacus import GradSampleModule
from torch import nn
from torch.func import functional_call, grad, vmap
from torchvision.models.resnet import BasicBlock, ResNet

from benchmarks.tables import print_table
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import held
from cia_cli.models.architecture import build, choose_architecture, initial_weights, weights_of
from cia_cli.signals.gradients import cosines
from cia_cli.signals.passes import Passes

RUNTIME = Runtime.create()
TOKENS = 24


class Gpt(nn.Module):
    """distilgpt2 as a classifier of texts. Opacus has no rule for its `Conv1D`, so those are
    `Linear` for all three."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2Model
        from transformers.pytorch_utils import Conv1D

        super().__init__()
        still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        self.body = GPT2Model(GPT2Config(n_layer=6, attn_implementation="eager", **still))
        self.head = nn.Linear(768, 10)
        for name, layer in list(self.body.named_modules()):
            if isinstance(layer, Conv1D):
                self.body.set_submodule(name, nn.Linear(*layer.weight.shape))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(TOKENS, device=tokens.device).expand_as(tokens)
        mask = torch.full((1, 1, TOKENS, TOKENS), -1e9, device=tokens.device).triu(1)
        states = self.body(tokens, position_ids=positions, attention_mask=mask)[0]
        return self.head(states[:, -1])


class Block(BasicBlock):
    """ResNet's, without the steps in place that Opacus's hooks refuse."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (inner + (self.downsample(x) if self.downsample else x)).relu()


def setting(name: str) -> tuple[nn.Module, Records, tuple[int, ...]]:
    """A network, its records, and the batch sizes that the peers try."""
    if name == "distilgpt2":
        records = Records(torch.randint(50257, (96, TOKENS)), torch.randint(10, (96,)))
        return Gpt().to(RUNTIME.device).eval(), records, (2, 6)
    if name == "resnet18":
        # Opacus refuses BatchNorm.
        network = ResNet(Block, [2] * 4, 10, norm_layer=partial(nn.GroupNorm, 32))
        network.to(RUNTIME.device).relu.inplace = False
    else:
        architecture = choose_architecture(name, (3, 32, 32), 10)
        network = build(architecture, initial_weights(architecture, 0, RUNTIME), RUNTIME)
    return network.eval(), Records(torch.randn(192, 3, 32, 32), torch.randint(10, (192,))), (8, 32)


def by_opacus(network: nn.Module) -> Callable[[Records], dict]:
    network = copy.deepcopy(network).train()
    wrapped = GradSampleModule(network, loss_reduction="sum")

    def gradients(batch: Records) -> dict:
        wrapped.zero_grad(set_to_none=True)
        nn.functional.cross_entropy(wrapped(batch.inputs), batch.labels, reduction="sum").backward()
        return {name: each.grad_sample for name, each in network.named_parameters()}

    return gradients


def by_vmap(network: nn.Module) -> Callable[[Records], dict]:
    def loss(tensors: dict, inputs: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        outputs = functional_call(network, tensors, inputs[None])
        return nn.functional.cross_entropy(outputs, label[None])

    tensors = {name: each.detach() for name, each in network.named_parameters()}
    return lambda batch: vmap(grad(loss), (None, 0, 0))(tensors, batch.inputs, batch.labels)


def from_gradients(gradients: Callable, stacks: dict, batch: Records) -> torch.Tensor:
    found = {n: each.flatten(1) for n, each in gradients(batch.to(RUNTIME.device)).items()}
    products = sum(each @ stacks[name].T for name, each in found.items())
    squares = sum(each.square().sum(dim=1) for each in found.values())
    return (products / squares.sqrt()[:, None]).cpu()


def timed(work: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    clock = time.perf_counter if RUNTIME.accelerated else time.process_time
    began = clock()
    result = work()
    return clock() - began, result


def compare(name: str, updates: int) -> list[str]:
    network, records, sizes = setting(name)
    start = weights_of(network)
    ends = [{n: t + 1e-3 * torch.randn_like(t) for n, t in start.items()} for _ in range(updates)]
    passes = Passes.of(copy.deepcopy(network), records, RUNTIME)
    with RUNTIME.fast_products():
        ours, expected = timed(partial(cosines, passes, records, start, list(map(held, ends))))
    row = [name, f"{1000 * (ours := ours / len(records)):.1f}"]
    stacks = {n: torch.stack([start[n] - end.pop(n) for end in ends]).flatten(1) for n in start}
    lengths = sum(each.square().sum(dim=1) for each in stacks.values()).sqrt()
    stacks = {n: each.div_(lengths[:, None]).to(RUNTIME.device) for n, each in stacks.items()}
    for peer in (by_opacus, by_vmap):
        tried, gradients = [], peer(network)
        gradients(records[:2].to(RUNTIME.device))
        for size, is_fast in ((sizes[0], False), (sizes[1], False), (sizes[1], True)):
            with RUNTIME.fast_products(is_fast):
                seconds, found = timed(partial(from_gradients, gradients, stacks, records[:size]))
            torch.testing.assert_close(found, expected[:size], rtol=1e-2, atol=1e-5)
            tried.append(seconds / size)
        row.append(f"{1000 * min(tried):.1f}: {min(tried) / ours:.1f} times")
    print(*row, sep=", ", file=sys.stderr)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "distilgpt2"])
    parser.add_argument("--updates", type=int, default=10)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"{given.updates} updates, on {RUNTIME.description}")
    rows = [compare(name, given.updates) for name in given.models]
    print_table(("Milliseconds a record", "cia", "Opacus", "vmap"), rows)
