"""Which rule reads which type of layer."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)

_RULES: dict[str, Rule] = {}


def layer_rule(*types: type[nn.Module] | str) -> Callable[[RuleT], RuleT]:
    """Registers a function that runs in place of the `forward` of layers of those types.

    It is called as `rule(layer, tap, *args, **kwargs)`, returns what `forward` would, and notes
    each use of the layer's tensors on the `Tap`. A tensor with a use that is not noted goes
    through autograd, one record at a time.

    Args:
        types: Classes, or their full names where importing them would be slow.

    Example:
        @layer_rule(Projection)
        def projection(layer, tap, inputs):
            return tap.linear(inputs, layer.matrix, None)
    """

    def register(rule: RuleT) -> RuleT:
        _RULES.update({each if isinstance(each, str) else _name(each): rule for each in types})
        return rule

    return register


def rule_for(layer: nn.Module) -> Rule | None:
    """A subclass has its parent's rule for as long as it computes as its parent does."""
    if "forward" in vars(layer):
        return None
    for kind in type(layer).__mro__:
        if _name(kind) in _RULES or {"forward", "_conv_forward"} & vars(kind).keys():
            return _RULES.get(_name(kind))
    return None


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
