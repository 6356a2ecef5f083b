"""Each record's loss gradient, held as its factors, from one backward pass over a batch.

A layer's gradient for one record follows from its input a and the gradient e at its output.
For a dense layer it is the outer product e a^T, which need never be built: its norm is |e||a|,
and its product with a matrix D is e^T D a.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from cia_cli.data.records import Records
from cia_cli.signals.outputs import loss_gradients

# A convolution's patches are many times its input. So few stay in a processor's cache.
_RECORDS_IN_CACHE = 4


@dataclass(frozen=True)
class Outer:
    """A dense layer's gradients. The bias is the weight of a last input that is always 1."""

    inputs: torch.Tensor
    errors: torch.Tensor

    def squared_norms(self) -> torch.Tensor:
        return self.errors.square().sum(dim=1) * self.inputs.square().sum(dim=1)

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        """Records x matrices, for a stack of matrices that `as_matrix` made."""
        projected = (matrices.flatten(0, 1) @ self.inputs.T).unflatten(0, matrices.shape[:2])
        return torch.sum(projected.mul_(self.errors.T.contiguous()), dim=1).T


@dataclass(frozen=True)
class Whole:
    """A convolution's gradients, which are small enough to build."""

    gradients: torch.Tensor

    def squared_norms(self) -> torch.Tensor:
        return torch.square(torch.linalg.vector_norm(self.gradients, dim=(1, 2)))

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        return self.gradients.flatten(1) @ matrices.flatten(1).T


def layers_of(network: nn.Module) -> dict[str, nn.Module]:
    named = network.named_modules()
    return {name: layer for name, layer in named if list(layer.parameters(recurse=False))}


def as_matrix(weights: Mapping[str, torch.Tensor], layer: str) -> torch.Tensor:
    """A layer's weights as outputs x inputs, laid out as its gradients are."""
    matrix = weights[f"{layer}.weight"].movedim(1, -1).flatten(1)
    bias = weights.get(f"{layer}.bias")
    return matrix if bias is None else torch.cat([matrix, bias[:, None]], dim=1)


class Pass:
    """A forward pass that remembers what those layers took and gave."""

    def __init__(self, network: nn.Module, layers: Mapping[str, nn.Module], batch: Records) -> None:
        self._layers, self._labels = layers, batch.labels
        self._seen: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
        hooks = [layer.register_forward_hook(self._remember) for layer in layers.values()]
        try:
            with torch.enable_grad():
                self.logits: torch.Tensor = network(batch.inputs)
        finally:
            for hook in hooks:
                hook.remove()

    def _remember(self, layer: nn.Module, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        self._seen[layer] = given[0].detach(), output.requires_grad_()

    def gradients(self) -> tuple[dict[str, Outer | Whole], torch.Tensor]:
        """Each layer's gradients, divided by a float64 scale for each record, and the scales."""
        # Gradients are linear in this one. Sent back at size 1, a tiny one cannot underflow.
        at_logits = loss_gradients(self.logits.detach().cpu().double(), self._labels.cpu())
        scale = at_logits.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)
        inputs, outputs = zip(*(self._seen[layer] for layer in self._layers.values()), strict=True)
        errors = torch.autograd.grad(
            self.logits, outputs, (at_logits / scale).to(self.logits), retain_graph=True
        )
        each = zip(self._layers.items(), inputs, errors, strict=True)
        return {name: _factored(layer, a, e) for (name, layer), a, e in each}, scale[:, 0]


def _factored(layer: nn.Module, inputs: torch.Tensor, errors: torch.Tensor) -> Outer | Whole:
    if isinstance(layer, nn.Linear):
        return Outer(inputs if layer.bias is None else _with_ones(inputs), errors)
    assert isinstance(layer, nn.Conv2d)
    errors, width = errors.flatten(start_dim=2), layer.weight[0].numel()
    gradients = errors.new_empty(*errors.shape[:2], width + (layer.bias is not None))
    gradients[:, :, width:] = errors.sum(dim=2, keepdim=True)
    size = _RECORDS_IN_CACHE if errors.is_cpu else len(errors)
    for part, a, e in zip(*(each.split(size) for each in (gradients, inputs, errors)), strict=True):
        part[:, :, :width] = torch.bmm(e, _patches(layer, a))
    return Whole(gradients)


def _with_ones(inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.pad(inputs, (0, 1), value=1)


def _patches(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """Records x positions x (rows, columns, channels). `unfold` is slow on channels-last data."""
    assert not isinstance(layer.padding, str)
    assert (layer.groups, layer.dilation) == (1, (1, 1))
    rows, columns = layer.padding
    if rows or columns:
        inputs = nn.functional.pad(inputs, (columns, columns, rows, rows))
    windows = inputs.movedim(1, -1)
    for axis, (size, stride) in enumerate(zip(layer.kernel_size, layer.stride, strict=True), 1):
        windows = windows.unfold(axis, size, stride)
    return windows.movedim(3, -1).flatten(3).flatten(1, 2)
