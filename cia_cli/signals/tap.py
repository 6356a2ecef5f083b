"""How a layer rule says what its layer did with its tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cia_cli.signals.factors import Built, Factors, Gradients

Reader = Callable[[Tensor, Tensor], Gradients]
"""Makes gradients of a layer's inputs and errors, each records x positions x the item's axes."""


@dataclass(frozen=True)
class Folding:
    """How a tensor becomes a matrix of outputs x inputs. A vector becomes one row."""

    order: tuple[int, ...] = ()
    """Of the axes. The first is the outputs'."""
    window: tuple[slice, ...] = ()
    """The entries that can have a gradient."""

    def matrix(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.window]
        tensor = tensor.permute(self.order) if self.order else tensor
        return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)


AS_STORED = Folding()


@dataclass(frozen=True, eq=False)
class Use:
    """One time that a tensor went into a layer's output."""

    inputs: Tensor
    output: GradientEdge
    leading: torch.Size
    """The output's axes of records and positions, in the model's own order."""
    read: Reader
    folding: Folding
    any_type: bool


class Tap:
    """Notes each use of the `wanted` tensors, during one forward pass."""

    def __init__(self, wanted: Iterable[Tensor]) -> None:
        self.wanted = set(wanted)
        self.uses: dict[Tensor, list[Use]] = defaultdict(list)

    def note(
        self,
        tensor: Tensor | None,
        inputs: Tensor,
        outputs: Tensor,
        read: Reader,
        *,
        axes: int = 1,
        folding: Folding = AS_STORED,
        any_type: bool = False,
    ) -> None:
        """Notes that `tensor` was used once, to make `outputs` of `inputs`.

        Args:
            read: Gives the tensor's gradients from the inputs and the errors at the outputs.
            axes: How many of the last axes of `outputs` make one item. The others count records
                and positions, and `inputs` must begin with the same.
            folding: The shape in which `read` gives the gradients.
            any_type: Whether `read` can be handed both in 16 bits.
        """
        if tensor is not None and tensor in self.wanted and outputs.requires_grad:
            # The edge still leads here after an in-place ReLU has overwritten the output.
            edge, leading = get_gradient_edge(outputs), outputs.shape[: outputs.ndim - axes]
            self.uses[tensor].append(Use(inputs.detach(), edge, leading, read, folding, any_type))

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`torch.nn.functional.linear` of `inputs`, `weight` and `bias`, with both uses noted."""
        outputs = nn.functional.linear(inputs, weight, bias)
        self.note(weight, inputs, outputs, Factors, any_type=True)
        self.note(bias, inputs, outputs, summed_errors)
        return outputs


def summed_errors(inputs: Tensor, errors: Tensor) -> Built:
    """The gradients of a bias that is added to each item."""
    return Built(errors.sum(dim=1).flatten(1)[:, None])


def summed_by_channel(inputs: Tensor, errors: Tensor) -> Built:
    """The gradients of a bias for each channel, which is an item's first axis."""
    return Built(errors.sum(dim=(1, *range(3, errors.ndim)))[:, None])
