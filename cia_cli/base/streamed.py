"""A tensor that is too large to hold, and makes its rows when they are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

Maker = Callable[[], Tensor]
"""Gives one row, the same at every call. It is pickled when work goes to another process."""

_BLOCK_BYTES = 2**22
_PROPERTIES = "shape dtype ndim device layout nbytes is_cpu is_cuda requires_grad _version"
_METHODS = "__len__ size dim numel element_size is_floating_point is_inference"
NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}


class Streamed(Tensor):
    """Its shape and type cost nothing, and `tensor[rows]` makes only those rows.

    Any other use makes all the rows for that one use, so code that knows nothing of it still works.
    """

    makers: NDArray[np.object_]

    @staticmethod
    def __new__(cls: Any, makers: Sequence[Maker] | NDArray[Any], like: Tensor) -> "Streamed":
        """The rows have the shape and the type of those in `like`."""
        shape = len(makers), *like.shape[1:]
        made: Streamed = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype)
        made.makers = np.asarray(makers, dtype=object)
        return made

    def selected(self, rows: Any) -> Tensor:
        """As `self[rows]`, but nothing is made yet."""
        places = places_of(rows)
        return self[rows] if places is None else Streamed(self.makers[places], self)

    def whole(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for row, make in zip(values, self.makers, strict=True):
            row.copy_(make())
        return values

    def __getitem__(self, rows: Any) -> Tensor:
        if isinstance(rows, int | np.integer):
            return self[[rows]][0]
        places = places_of(rows)
        return self.whole()[rows] if places is None else Streamed(self.makers[places], self).whole()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Streamed({tuple(self.shape)}, {self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Streamed, (self.makers, self[:0])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], Streamed):
            raise TypeError("pictures that stream cannot be changed in place, so clone them first")
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Streamed, Streamed.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def places_of(rows: Any) -> slice | NDArray[Any] | None:
    """The `rows` as NumPy takes them. None if they are on a device, or no plain choice of rows."""
    if isinstance(rows, slice):
        return rows
    if isinstance(rows, tuple) or (isinstance(rows, Tensor) and not rows.is_cpu):
        return None
    if (places := np.asarray(rows)).ndim != 1:
        return None
    return places if len(places) else slice(0)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of both. They stream if those of either do."""
    parts = [first, second]
    alike = len({(each.dtype, each.shape[1:], each.device) for each in parts}) == 1
    if not (alike and any(isinstance(each, Streamed) for each in parts)):
        return torch.cat(parts)
    return Streamed([make for each in parts for make in _makers(each)], first)


def mapped(values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change(values)`, for a `change` that treats each row alone. Streamed rows stay streamed."""
    if not isinstance(values, Streamed):
        return change(values)
    return Streamed([partial(_changed, make, change) for make in values.makers], change(values[:1]))


def blocks(values: Tensor) -> Iterator[Tensor]:
    """The rows in order, a few megabytes at a time."""
    size = max(_BLOCK_BYTES // max(math.prod(values.shape[1:]) * values.element_size(), 1), 1)
    return (values[start : start + size] for start in range(0, len(values), size))


def reduced(values: Tensor, summary: Callable[[Tensor], Tensor]) -> Tensor:
    """`summary(values)` block by block, for one that gives a few numbers for each row."""
    # Small results that were kept apart would each pin a freed block in the allocator's heap.
    first = summary(values[:1])
    whole, done = first.new_empty(len(values), *first.shape[1:]), 0
    for block in blocks(values):
        whole[done : done + len(block)] = summary(block)
        done += len(block)
    return whole


def _changed(make: Maker, change: Callable[[Tensor], Tensor]) -> Tensor:
    return change(make()[None])[0]


def _makers(values: Tensor) -> Sequence[Maker]:
    if isinstance(values, Streamed):
        return list(values.makers)
    return [partial(torch.select, values, 0, row) for row in range(len(values))]
