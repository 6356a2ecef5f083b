"""Each record's loss gradient, from one backward pass over a batch.

A tensor is read by its layer's rule if the rules noted all its uses, and if the records can be
told apart in them. Any other tensor goes through autograd, one record at a time.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from cia_cli.base.runtime import differentiable
from cia_cli.core.records import Records
from cia_cli.signals.factors import Built, Gradients, added
from cia_cli.signals.rules import rule_for
from cia_cli.signals.tap import AS_STORED, Folding, Tap, Use
from cia_cli.tasks.catalogue import task_of

Tensors = Mapping[str, torch.Tensor]

# A convolution's patches are many times its input. So many bytes stay in a processor's cache.
_MOST_IN_CACHE = 2**21

RecordAxes = dict[object, list[int | None]]
"""The axis that counts the records in each use of a tensor, or None if there is no such axis."""
_RECORD_AXES: WeakKeyDictionary[nn.Module, RecordAxes] = WeakKeyDictionary()


def trained_tensors(network: nn.Module) -> dict[str, torch.Tensor]:
    """By their names in the state dict. A tied one has the first of its names."""
    return {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}


class Pass:
    """One pass over a batch, forward and back, that notes what gives the `tensors`' gradients."""

    def __init__(
        self,
        network: nn.Module,
        tensors: Tensors,
        batch: Records,
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
        axes: RecordAxes | None = None,
    ) -> None:
        """`axes` holds what passes of the same architecture have found, and gains by this one."""
        self.network, self.tensors, self._batch, self._count = network, tensors, batch, len(batch)
        self.task, self._precision, tap = task_of(network), precision, Tap(tensors.values())
        with _ruled(network, tap):
            self.outputs = self._forward(batch)
        errors = self.task.loss_gradients(self.outputs.detach().cpu().double(), batch.labels.cpu())
        self.scales = errors.flatten(1).abs().amax(dim=1).clamp_min(torch.finfo(torch.float64).tiny)
        """Each record's largest error at the outputs, in float64: 1 - p(label) for a classifier."""
        # Gradients are linear in this one. Sent back at size 1, a tiny one cannot underflow.
        self._sent = _times(errors, 1 / self.scales).to(self.outputs)
        noted = [use for uses in tap.uses.values() for use in uses]
        self._errors, in_graph = self._sent_back(noted, self._sent), _uses_in(self.outputs)
        live = {n: [u for u in tap.uses[t] if u in self._errors] for n, t in tensors.items()}
        self._uses = {
            name: uses
            for name, uses in live.items()
            if len(uses) == in_graph[tensors[name]] and len({repr(u.folding) for u in uses}) == 1
        }
        self._axes = self._record_axes(
            _RECORD_AXES.setdefault(network, {}) if axes is None else axes
        )
        self.by_rule = [name for name in self._uses if None not in self._axes[name]]
        self.used = [name for name, tensor in tensors.items() if in_graph[tensor]]
        self.is_rounded = any(each.element_size() == 2 for each in self._errors.values())

    def folding(self, name: str) -> Folding:
        return self._uses[name][0].folding if name in self._uses else AS_STORED

    def gradients(self, name: str, rounded: bool = False) -> Iterator[Gradients]:
        """That tensor's gradients over their `scales`, a few records at a time.

        If they may be `rounded`, some come in bfloat16.
        """
        if name not in self.by_rule:
            yield self._by_autograd[name]
            return
        uses = self._uses[name]
        dtype = torch.bfloat16 if rounded and all(u.any_type for u in uses) else self._sent.dtype
        pairs = [
            [self._by_record(each, use, axis, dtype) for each in (use.inputs, self._errors[use])]
            for use, axis in zip(uses, self._axes[name], strict=True)
        ]
        # Each position of a layer with a matrix holds about one row of it.
        width = self.shape(name)[1]
        held = sum(max(e[0].numel(), e[0].numel() // e.shape[2] * width) for _, e in pairs)
        size = (
            max(_MOST_IN_CACHE // max(held * dtype.itemsize, 1), 1)
            if self.outputs.is_cpu
            else self._count
        )
        for first in range(0, self._count, size):
            rows = slice(first, first + size)
            yield added([u.read(a[rows], e[rows]) for u, (a, e) in zip(uses, pairs, strict=True)])

    def squared_norms(self) -> torch.Tensor:
        """Of each record's whole gradient over its scale, without holding the batch's gradients."""
        by_rule = (torch.cat([p.squared_norms() for p in self.gradients(n)]) for n in self.by_rule)
        squares = torch.stack([self._sent.new_zeros(self._count), *by_rule]).sum(dim=0)
        for place, _, matrix in self._one_by_one():
            squares[place] += Built(matrix[None]).squared_norms()[0]
        return squares

    def shape(self, name: str) -> torch.Size:
        """Outputs x inputs."""
        return self.folding(name).matrix(self.tensors[name]).shape

    def _forward(self, batch: Records) -> torch.Tensor:
        with torch.enable_grad(), differentiable(self.network), self._precision():
            outputs = self.task.forward(self.network, batch)
            return outputs.float() if outputs.element_size() == 2 else outputs

    def _sent_back(self, uses: Sequence[Use], sent: torch.Tensor) -> dict[Use, torch.Tensor]:
        """The errors at those of the uses that the outputs depend on."""
        if not (uses and self.outputs.requires_grad):
            return {}
        edges = [use.output for use in uses]
        errors = torch.autograd.grad(self.outputs, edges, sent, True, allow_unused=True)
        return {use: each for use, each in zip(uses, errors, strict=True) if each is not None}

    def _record_axes(self, known: RecordAxes) -> dict[str, list[int | None]]:
        """Shapes can mislead, so send each record's error back at another size, and see where."""
        if self._count == 1:
            # Any axis would do, but a gradient must have the form that it has among others.
            return {name: known.get(name, [0] * len(uses)) for name, uses in self._uses.items()}

        def form(use: Use) -> object:
            """What held for one batch holds for another of the same form."""
            if self._count in use.leading:
                return len(use.leading), use.leading.index(self._count)
            return use.leading.numel() / self._count

        keys = {name: (name, *map(form, uses)) for name, uses in self._uses.items()}
        if not (new := {n: uses for n, uses in self._uses.items() if keys[n] not in known}):
            return {name: known[key] for name, key in keys.items()}
        # Powers of two scale without rounding.
        drawn = torch.randint(-4, 5, (self._count,), generator=torch.Generator().manual_seed(0))
        marks = (2.0 ** (drawn * 2 + torch.arange(self._count) % 2)).to(self._sent)
        marked = self._sent_back([u for n in new for u in new[n]], _times(self._sent, marks))

        def counts_records(use: Use, axis: int) -> bool:
            if use.leading[axis] % self._count or not use.leading.numel():
                return False
            plain, other = (
                self._by_record(e[use], use, axis, marks.dtype) for e in (self._errors, marked)
            )
            return bool((_times(other, 1 / marks) - plain).norm() <= 1e-3 * plain.norm())

        def axis_of(use: Use) -> int | None:
            return next(filter(partial(counts_records, use), range(len(use.leading))), None)

        found = {name: list(map(axis_of, uses)) for name, uses in new.items()}
        # Errors that are all zero fit any axis, and may not stay zero.
        known |= {keys[n]: found[n] for n in new if all(self._errors[u].any() for u in new[n])}
        known |= {name: [None] for name in found if None in found[name]}
        return {name: found.get(name) or known[key] for name, key in keys.items()}

    def _by_record(
        self, values: torch.Tensor, use: Use, axis: int | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """Records x positions x the item's axes."""
        item = values.shape[len(use.leading) :]
        values = values.to(dtype) if values.is_floating_point() else values
        return values.movedim(axis or 0, 0).reshape(self._count, -1, *item)

    @cached_property
    def _by_autograd(self) -> dict[str, Built]:
        rest = {name: tensor for name, tensor in self.tensors.items() if name not in self.by_rule}
        built = {name: rest[name].new_zeros(self._count, *self.shape(name)) for name in rest}
        for place, name, matrix in self._one_by_one():
            built[name][place] = matrix
        return {name: Built(matrices) for name, matrices in built.items()}

    def _one_by_one(self) -> Iterator[tuple[int, str, torch.Tensor]]:
        """Each record's place, with the name and the gradient of each tensor that has no rule."""
        used = [name for name in self.used if name not in self.by_rule]
        tensors = [self.tensors[name] for name in used]
        for place in range(self._count if used else 0):
            rows = slice(place, place + 1)
            # In training, a second pass would draw other dropout than the one being clipped.
            again = not self.network.training and self._count > 1
            with torch.enable_grad():
                outputs = self._forward(self._batch[rows]) if again else self.outputs[rows]
            gradients = torch.autograd.grad(
                outputs, tensors, self._sent[rows], True, materialize_grads=True
            )
            for name, gradient in zip(used, gradients, strict=True):
                yield place, name, self.folding(name).matrix(gradient.to_dense())


@contextmanager
def _ruled(network: nn.Module, tap: Tap) -> Iterator[None]:
    """Puts the rules in place of `forward`, which leaves the layers' hooks at work."""

    def run(layer: nn.Module, *args: object, **kwargs: object) -> object:
        outputs = rules[layer](layer, tap, *args, **kwargs)
        # A change in place would take a view out of the graph, and the errors would pass it by.
        is_view = isinstance(outputs, torch.Tensor) and outputs._base is not None
        return outputs.clone() if is_view else outputs

    layers = (each for each in network.modules() if tap.wanted.intersection(each.parameters()))
    rules = {layer: rule for layer in layers if (rule := rule_for(layer))}
    for layer in rules:
        vars(layer)["forward"] = partial(run, layer)
    try:
        yield
    finally:
        for layer in rules:
            del vars(layer)["forward"]


def _uses_in(outputs: torch.Tensor) -> Counter[torch.Tensor]:
    """How often each parameter went into `outputs`. A tied one does so more than once."""
    uses: Counter[torch.Tensor] = Counter()
    waiting, visited = [outputs.grad_fn] if outputs.grad_fn else [], set()
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and hasattr(node, "variable"):
                uses[node.variable] += 1
            elif node is not None and node not in visited:
                visited.add(node)
                waiting.append(node)
    return uses


def _times(values: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Each record's rows of `values`, times its factor."""
    return (values.reshape(len(factors), -1) * factors[:, None]).view(values.shape)
