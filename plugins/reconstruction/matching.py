"""The cosine between the gradient of guessed records and an update, in a whitened metric.

A few directions of a layer's inputs make up most of its gradient, and a few records most of its
rows. Shrinking both gives fine detail and faint records a say. They are not shrunk all the way,
since that leaves no slope to follow.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cia_cli.plugin import ReconstructionContext, Records

_RANK, _POWER = 128, 0.75
# Directions weaker than this share of the strongest are left as they are.
_LEAST_OF_INPUTS, _LEAST_OF_ROWS = 0.02, 0.17
_MOST_ROWS = 8192


def _shrinking(rows: Tensor, least: float) -> Callable[[Tensor], Tensor]:
    """The map that takes out a share of each strong direction of those `rows`."""
    _, sizes, directions = torch.svd_lowrank(rows, min(_RANK, *rows.shape))
    floor = torch.maximum(sizes[-1], least * sizes[0]).clamp_min(1e-30)
    strong, shares = directions[:, sizes > floor], 1 - (floor / sizes[sizes > floor]) ** _POWER
    return lambda given: given - (given @ strong * shares) @ strong.T


class GradientMatch:
    def __init__(
        self, context: ReconstructionContext, network: nn.Module, own: Records, whiten: bool
    ) -> None:
        self._task, self._network = context.task, network
        every = {n: each for n, each in network.named_parameters() if n in context.change}
        self._tensors = {n: each for n, each in every.items() if each.ndim > 1} or every
        self._uses: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        layers = {f"{name}.weight": layer for name, layer in network.named_modules()}
        for name in self._tensors.keys() & layers.keys():
            if type(layers[name]) in (nn.Linear, nn.Conv2d):
                layers[name].register_forward_hook(partial(self._note, name))
        with torch.no_grad():
            self._task.forward(network, own)
        self._maps: dict[str, list[Callable[[Tensor], Tensor]]] = {}
        self._updates: dict[str, Tensor] = {}
        # The gradient of a dense layer on one row a record need never be built.
        self._factored = {n for n, uses in self._uses.items() if [a.ndim for a, _ in uses] == [2]}
        for name, tensor in self._tensors.items():
            update = context.change[name].to(tensor.device).reshape(len(tensor), -1)
            bias = context.change.get(name.removesuffix("weight") + "bias")
            if bias is not None and name in self._factored:
                # Without it, a ReLU network would not tell a record from a multiple of it.
                update = torch.cat([update, bias.to(update)[:, None]], dim=1)
            if whiten and name in self._uses:
                seen = _rows(layers[name], self._inputs(name, update))
                inputs = _shrinking(seen, _LEAST_OF_INPUTS)
                rows = _shrinking(inputs(update).T, _LEAST_OF_ROWS)
                self._maps[name], update = [inputs, rows], rows(inputs(update).T).T
            self._updates[name] = update
        length = max(sum(each.square().sum() for each in self._updates.values()) ** 0.5, 1e-30)
        self._updates = {name: each / length for name, each in self._updates.items()}

    def cosine(self, guesses: Records, weights: Tensor) -> Tensor:
        self._uses.clear()
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            outputs = self._task.forward(self._network, guesses)
        loss = (weights * self._task.losses(outputs, guesses.labels)).mean()
        wanted = [
            self._uses[n][0][1] if n in self._factored else t for n, t in self._tensors.items()
        ]
        gradients = torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
        product = square = loss.new_zeros(())
        for (name, update), gradient in zip(self._updates.items(), gradients, strict=True):
            of_inputs, of_rows = self._maps.get(name, (nn.Identity(), nn.Identity()))
            if name in self._factored:
                inputs, errors = of_inputs(self._inputs(name, update)), of_rows(gradient)
                product = product + (errors @ update * inputs).sum()
                square = square + (inputs @ inputs.T * (errors @ errors.T)).sum()
            else:
                built = of_rows(of_inputs(gradient.reshape(update.shape)).T).T
                product, square = product + (built * update).sum(), square + built.square().sum()
        return product / square.clamp_min(1e-30).sqrt()

    def _inputs(self, name: str, update: Tensor) -> Tensor:
        """With a 1 for the bias, where the `update` has that."""
        inputs = self._uses[name][0][0]
        if name not in self._factored:
            return inputs
        return nn.functional.pad(inputs, (0, update.shape[1] - inputs.shape[1]), value=1)

    def _note(self, name: str, layer: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        self._uses[name].append((given[0], output))
        # A ReLU that works in place would overwrite it.
        return output.clone() if output.ndim == 2 else output


def _rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """What one row of the layer's weight is multiplied with."""
    if isinstance(layer, nn.Conv2d):
        inputs = inputs[: max(_MOST_ROWS // inputs[0, 0].numel(), 1)]
        groups = inputs.unflatten(1, (layer.groups, -1)).flatten(0, 1)
        height, width = layer.kernel_size
        padding = (height // 2, width // 2) if any(layer.padding) else 0
        inputs = nn.functional.unfold(groups, layer.kernel_size, padding=padding).mT
    return inputs.flatten(0, -2)[:_MOST_ROWS]
