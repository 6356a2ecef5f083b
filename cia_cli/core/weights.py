"""A model's tensors, by name."""

import torch

Weights = dict[str, torch.Tensor]
"""A state dict on the CPU."""
# Of a row's length, what the rounding of a long training's decay can come to.
_ROUNDING = 1e-5


def size_in_bytes(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def is_finite(weights: Weights) -> bool:
    # An attention mask of minus infinity is a buffer like any other.
    return not any((tensor.isnan() | tensor.isposinf()).any() for tensor in weights.values())


def unchanged(before: Weights, after: Weights) -> Weights:
    """The tensors of `before` that `after` has too, with the same type and values."""
    alike = (name for name in before if name in after and before[name].dtype == after[name].dtype)
    return {name: before[name] for name in alike if before[name].equal(after[name])}


def are_equal(one: Weights, other: Weights) -> bool:
    return len(unchanged(one, other)) == len(one) == len(other)


def is_within(part: torch.Tensor, whole: torch.Tensor) -> bool:
    """Whether the `part` has the same axes, and is no longer along any."""
    return part.ndim == whole.ndim and all(map(int.__le__, part.shape, whole.shape))


def leading(whole: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """A view of its first rows and columns, in the shape of the `part`."""
    return whole[tuple(map(slice, part.shape))]


def padded(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """The `part` in the shape of the `whole`, with zeros in the rows and columns that it lacks."""
    if part.numel() == whole.numel():
        return part
    leading(wide := part.new_zeros(whole.shape), part).copy_(part)
    return wide


def half_type(tensor: torch.Tensor) -> torch.dtype | None:
    """The 16-bit type to which the `tensor` was rounded, even if it was widened again."""
    for half in (torch.bfloat16, torch.float16) if tensor.is_floating_point() else ():
        # A few values rule out most tensors at no cost.
        parts = tensor.flatten()[:64], tensor
        if all(each.to(half).to(each.dtype).equal(each) for each in parts):
            return half
    return None


def moved_rows(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """Which rows of a table changed from `start` to `end`, beyond rounding and weight decay."""
    shrinkage = (start * end).sum(dim=1) / start.square().sum(dim=1).clamp_min(1e-30)
    rounding = torch.finfo(half).eps / 2 if (half := half_type(end)) else _ROUNDING
    return torch.gt((end - shrinkage[:, None] * start).norm(dim=1), rounding * start.norm(dim=1))
