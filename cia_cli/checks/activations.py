"""Is `--model` the one that trained? Weights fit it with any activation or pooling."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cia_cli.base.references import is_on_hub
from cia_cli.checks.base import Inspection, check
from cia_cli.models.architecture import build
from cia_cli.schema.documents.premises import Premise
from cia_cli.signals import outputs

# With the right model, no swap lowers the loss by more than a few percent.
_RECORDS, _CLEARLY_LOWER = 256, 0.88
_SCALES = tuple(2 ** (power / 2) for power in range(-20, 9))
_LARGER = tuple(scale for scale in _SCALES if 1 <= scale <= 4)
# A loss near zero rests on a few records. It must fall by this much more, or else by half.
_SLIGHT = 0.01
_FAMILIES: tuple[dict[str, Callable[..., Tensor]], ...] = (
    {name: getattr(functional, name) for name in ("relu", "leaky_relu", "elu", "gelu", "silu")}
    | {"tanh": torch.tanh, "sigmoid": torch.sigmoid},
    {name: getattr(functional, name) for name in ("max_pool2d", "avg_pool2d")},
)


class _Swap(TorchFunctionMode):
    """Notes the functions that are called, and calls `new` in place of the one named `old`."""

    def __init__(self, old: str = "", new: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        self._old, self._new, self.called = old, new, set[str]()

    def __torch_function__(
        self, function: Any, types: Any, given: Any = (), named: Any = None
    ) -> Any:
        name, named = getattr(function, "__name__", "").strip("_"), named or {}
        self.called.add(name)
        if self._new is None or name != self._old:
            return function(*given, **named)
        if "pool" not in name:
            return self._new(given[0])
        window = {key: named[key] for key in named.keys() & {"kernel_size", "stride", "padding"}}
        return self._new(*given[:4], **window)


@check(reads="weights")
def wrong_model(inspection: Inspection) -> Iterator[Premise]:
    """Training made the weights for one function, so no other should suit the members better."""
    case = inspection.case
    # A model from the hub has a config that says what it computes.
    if not case.run.manifest.recording or is_on_hub(case.architecture.name):
        return
    records = case.records("evaluate", "fit", "select", member=True)[:_RECORDS]
    network = build(case.architecture, case.rounds[-1].result(), case.runtime)
    # A swap would also mend outputs that a defence or a short training has left at a wrong scale.
    scales = _SCALES if case.declared_defences else _LARGER

    def fit(swap: _Swap) -> tuple[float, float]:
        with swap:
            answers = outputs.logits(network, records, case.runtime)
        losses = (case.task.precise_losses(s * answers, records.labels).mean() for s in scales)
        return min(map(float, losses)), case.task.quality(answers, records.labels)

    loss, quality = fit(plain := _Swap())
    better = []
    for family in _FAMILIES:
        for old, new in product(sorted(plain.called & family.keys()), family):
            with suppress(RuntimeError, TypeError):
                lower, other = (loss, quality) if old == new else fit(_Swap(old, family[new]))
                if lower < max(_CLEARLY_LOWER * loss - _SLIGHT, loss / 2) and other >= quality:
                    better.append((lower, old, new))
    if better:
        lower, old, new = min(better)
        cause = f"the weights suit {new} better than the model's {old}"
        remedy = (
            f"The members' loss falls from {loss:.3g} to {lower:.3g}. Give the --model that "
            "trained, since the attacks follow its gradients, and the members that trained it."
        )
        # A light fine-tune has not yet made the weights suit its task, so a swap can do better.
        yield Premise.of("model", "open" if case.base else "failed", cause, remedy)
