"""How a layer rule says what its layer did with its tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cia_cli.signals.factors import Built, Factors, Gradients

Reader = Callable[[torch.Tensor, torch.Tensor], Gradients]
"""Makes gradients of a layer's inputs and errors, each records x positions x the item's axes."""


@dataclass(frozen=True)
class Folding:
    """How a tensor becomes a matrix of outputs x inputs. A vector becomes one row."""

    order: tuple[int, ...] = ()
    """Of the axes. The first is the outputs'."""
    window: tuple[slice, ...] = ()
    """The entries that can have a gradient."""

    def matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor[self.window]
        tensor = tensor.permute(self.order) if self.order else tensor
        return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)


AS_STORED = Folding()


@dataclass(frozen=True, eq=False)
class Use:
    """One time that a tensor went into a layer's output."""

    inputs: torch.Tensor
    output: GradientEdge
    leading: torch.Size
    """The output's axes of records and positions, in the model's own order."""
    read: Reader
    folding: Folding


class Tap:
    """Notes each use of the `wanted` tensors, during one forward pass."""

    def __init__(self, wanted: Iterable[torch.Tensor]) -> None:
        self._wanted = set(wanted)
        self.uses: dict[torch.Tensor, list[Use]] = defaultdict(list)

    def wants_any(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether the gradient of any of those `tensors` is wanted."""
        return not self._wanted.isdisjoint(tensors)

    def note(
        self,
        tensor: torch.Tensor | None,
        inputs: torch.Tensor,
        outputs: torch.Tensor,
        read: Reader,
        *,
        axes: int = 1,
        folding: Folding = AS_STORED,
    ) -> None:
        """Notes that `tensor` was used once, to make `outputs` of `inputs`.

        Args:
            read: Gives the tensor's gradients from the inputs and the errors at the outputs.
            axes: How many of the last axes of `outputs` make one item. The others count records
                and positions, and `inputs` must begin with the same.
            folding: The shape in which `read` gives the gradients.
        """
        if tensor is not None and tensor in self._wanted and outputs.requires_grad:
            # The edge still leads here after an in-place ReLU has overwritten the output.
            edge, leading = get_gradient_edge(outputs), outputs.shape[: outputs.ndim - axes]
            self.uses[tensor].append(Use(inputs.detach(), edge, leading, read, folding))

    def linear(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """`torch.nn.functional.linear` of `inputs`, `weight` and `bias`, with both uses noted."""
        outputs = nn.functional.linear(inputs, weight, bias)
        self.note(weight, inputs, outputs, Factors)
        self.note(bias, inputs, outputs, summed_errors)
        return outputs


def summed_errors(inputs: torch.Tensor, errors: torch.Tensor) -> Built:
    """The gradients of a bias that is added to each item."""
    return Built(errors.sum(dim=1).flatten(1)[:, None])


def summed_by_channel(inputs: torch.Tensor, errors: torch.Tensor) -> Built:
    """The gradients of a bias for each channel, which is an item's first axis."""
    return Built(errors.sum(dim=(1, *range(3, errors.ndim)))[:, None])
