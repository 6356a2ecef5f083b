"""Per-record gradient norms, from one backward pass over a batch.

A layer's gradient for one record follows from its input a and the gradient e at its output.
For a dense layer it is the outer product e a^T, whose norm |e||a| needs no product at all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cia_cli.data.records import Records
from cia_cli.runtime import Runtime
from cia_cli.signals.outputs import loss_gradients


def gradient_norms(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x layers: the L2 norm of each record's loss gradient, weight and bias together."""
    layers = [module for module in network.modules() if list(module.parameters(recurse=False))]
    batches = records.batches(runtime.batch_size)
    return torch.cat([_batch_norms(network, layers, batch, runtime) for batch in batches])


def _batch_norms(
    network: nn.Module, layers: list[nn.Module], batch: Records, runtime: Runtime
) -> torch.Tensor:
    inputs, outputs = {}, {}

    def remember(layer: nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        inputs[layer], outputs[layer] = arguments[0].detach(), output

    hooks = [layer.register_forward_hook(remember) for layer in layers]
    try:
        with torch.enable_grad():
            logits = network(batch.to(runtime.device).inputs)
    finally:
        for hook in hooks:
            hook.remove()
    # Gradients are linear in this one. Sent back at size 1, a tiny one cannot underflow.
    at_logits = loss_gradients(logits.detach().cpu().double(), batch.labels)
    scale = at_logits.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)
    at_outputs = torch.autograd.grad(
        logits, [outputs[layer] for layer in layers], (at_logits / scale).to(logits)
    )
    squares = [
        _SQUARED_NORM[type(layer)](layer, inputs[layer], at_output)
        for layer, at_output in zip(layers, at_outputs, strict=True)
    ]
    return torch.stack(squares, dim=1).cpu().double().sqrt() * scale


def _dense(layer: nn.Linear, a: torch.Tensor, e: torch.Tensor) -> torch.Tensor:
    return e.square().sum(dim=1) * (a.square().sum(dim=1) + (layer.bias is not None))


def _convolution(layer: nn.Conv2d, a: torch.Tensor, e: torch.Tensor) -> torch.Tensor:
    assert not isinstance(layer.padding, str)
    patches = nn.functional.unfold(
        a, layer.kernel_size, layer.dilation, layer.padding, layer.stride
    )
    e = e.flatten(start_dim=2)
    square = torch.bmm(e, patches.transpose(1, 2)).square().sum(dim=(1, 2))
    return square if layer.bias is None else square + e.sum(dim=2).square().sum(dim=1)


_SQUARED_NORM: dict[type[nn.Module], Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]] = {
    nn.Linear: _dense,
    nn.Conv2d: _convolution,
}
