"""Each record's loss gradient, held as its factors, from one backward pass over a batch.

A layer's gradient for one record follows from its input a and the gradient e at its output.
For a dense layer it is the outer product e a^T, which need never be built: its norm is |e||a|,
and its product with a matrix D is e^T D a. Layers that cannot be read so go through autograd.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cia_cli.core.records import Records
from cia_cli.signals.layers import Layer
from cia_cli.tasks.catalogue import task_of

# A convolution's patches are many times its input. So few stay in a processor's cache.
_RECORDS_IN_CACHE = 4
_MOST_BUILT = 2**26
_RANKS: dict[type, int] = {nn.Linear: 2, nn.Conv2d: 4}


@dataclass(frozen=True)
class Outer:
    """A dense layer's gradients. The bias is the weight of a last input that is always 1."""

    inputs: torch.Tensor
    errors: torch.Tensor

    def squared_norms(self) -> torch.Tensor:
        return self.errors.square().sum(dim=1) * self.inputs.square().sum(dim=1)

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        """Records x matrices, for a stack of matrices that `Layer.matrix` made."""
        projected = (matrices.flatten(0, 1) @ self.inputs.T).unflatten(0, matrices.shape[:2])
        return torch.sum(projected.mul_(self.errors.T.contiguous()), dim=1).T


@dataclass(frozen=True)
class Whole:
    """Any other layer's gradients, built."""

    gradients: torch.Tensor

    def squared_norms(self) -> torch.Tensor:
        return torch.square(torch.linalg.vector_norm(self.gradients, dim=(1, 2)))

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        return self.gradients.flatten(1) @ matrices.flatten(1).T


def batch_size_for(layers: Mapping[str, Layer], wanted: int) -> int:
    """Few enough records that the gradients which have to be built fit in memory."""
    built = sum(layer.size for layer in layers.values() if type(layer.module) is not nn.Linear)
    return max(min(wanted, _MOST_BUILT // max(built, 1)), 1)


class Pass:
    """A forward pass that remembers what those layers took and gave."""

    def __init__(self, network: nn.Module, layers: Mapping[str, Layer], batch: Records) -> None:
        self._network, self._layers, self._batch = network, layers, batch
        self.task = task_of(network)
        self._calls: dict[nn.Module, list[tuple[torch.Tensor, GradientEdge]]] = defaultdict(list)
        with ExitStack() as hooks, torch.enable_grad():
            for layer in filter(_has_fast_path, layers.values()):
                hooks.enter_context(
                    layer.module.register_forward_hook(self._remember, prepend=True)
                )
            self.logits: torch.Tensor = self.task.forward(network, batch)
        uses = _uses(self.logits)
        self.factored = {
            name: layer for name, layer in layers.items() if self._factors(layer, uses)
        }

    def _remember(self, layer: nn.Module, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        # The edge still leads here after an in-place ReLU has overwritten the output.
        if given and output.requires_grad:
            self._calls[layer].append((given[0].detach(), get_gradient_edge(output)))

    def _factors(self, layer: Layer, uses: Counter[torch.Tensor]) -> bool:
        """Whether the one call that was seen, a row for each record, is all that the layer did."""
        calls, rank = self._calls[layer.module], _RANKS.get(type(layer.module))
        if len(calls) != 1 or any(uses[tensor] != 1 for tensor in layer.tensors.values()):
            return False
        return len(calls[0][0]) == len(self._batch) and rank in (None, calls[0][0].ndim)

    def gradients(self) -> tuple[dict[str, Outer | Whole], torch.Tensor]:
        """Each layer's gradients, divided by a float64 scale for each record, and the scales."""
        # Gradients are linear in this one. Sent back at size 1, a tiny one cannot underflow.
        outputs = self.logits.detach().cpu().double()
        at_logits = self.task.loss_gradients(outputs, self._batch.labels.cpu())
        scale = at_logits.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)
        sent = (at_logits / scale).to(self.logits)
        found = self._by_autograd(sent)
        if self.factored:
            modules = [layer.module for layer in self.factored.values()]
            inputs, edges = zip(*(self._calls[module][0] for module in modules), strict=True)
            errors = torch.autograd.grad(self.logits, edges, sent, retain_graph=True)
            found |= dict(zip(self.factored, map(_factored, modules, inputs, errors), strict=True))
        return {name: found[name] for name in self._layers}, scale[:, 0]

    def _by_autograd(self, sent: torch.Tensor) -> dict[str, Outer | Whole]:
        """The other layers' gradients, one record at a time."""
        layers = {name: layer for name, layer in self._layers.items() if name not in self.factored}
        tensors = {name: each for layer in layers.values() for name, each in layer.tensors.items()}
        rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        for place in range(len(sent) if layers else 0):
            # cuDNN's recurrent layers refuse a backward pass in evaluation mode.
            with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                # In training, a second pass would draw other dropout than the one being clipped.
                again = not self._network.training
                alone = self._batch[place : place + 1]
                logits = self.task.forward(self._network, alone)[0] if again else self.logits[place]
                gradients = torch.autograd.grad(
                    logits, list(tensors.values()), sent[place], True, materialize_grads=True
                )
            by_name = {name: each.to_dense() for name, each in zip(tensors, gradients, strict=True)}
            for name, layer in layers.items():
                rows[name].append(layer.matrix(by_name))
        return {name: Whole(torch.stack(rows.pop(name))) for name in layers}


def _has_fast_path(layer: Layer) -> bool:
    module = layer.module
    if type(module) is nn.Conv2d:
        plain = (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        return layer.is_whole and plain and not isinstance(module.padding, str)
    if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d):
        return len(layer.tensors) == 2 and not module.training and module.running_mean is not None
    return layer.is_whole and type(module) is nn.Linear


def _uses(output: torch.Tensor) -> Counter[torch.Tensor]:
    """How often each parameter went into `output`. A tied one does so more than once."""
    uses: Counter[torch.Tensor] = Counter()
    waiting, visited = [output.grad_fn] if output.grad_fn else [], set()
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and hasattr(node, "variable"):
                uses[node.variable] += 1
            elif node is not None and node not in visited:
                visited.add(node)
                waiting.append(node)
    return uses


def _factored(layer: nn.Module, inputs: torch.Tensor, errors: torch.Tensor) -> Outer | Whole:
    if isinstance(layer, nn.Linear):
        return Outer(inputs if layer.bias is None else _with_ones(inputs), errors)
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        scaled = nn.functional.batch_norm(
            inputs, layer.running_mean, layer.running_var, eps=layer.eps
        )
        both = torch.cat([errors * scaled, errors], dim=1)
        return Whole(both.reshape(*both.shape[:2], -1).sum(dim=2)[:, None])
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
    rows, columns = layer.padding
    if rows or columns:
        inputs = nn.functional.pad(inputs, (columns, columns, rows, rows))
    windows = inputs.movedim(1, -1)
    for axis, (size, stride) in enumerate(zip(layer.kernel_size, layer.stride, strict=True), 1):
        windows = windows.unfold(axis, size, stride)
    return windows.movedim(3, -1).flatten(3).flatten(1, 2)
