"""A task: how a model meets a record, and what follows from the form of its labels."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.records import Records
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.metrics import OF_ANY_TASK, Metric
from cia_cli.schema.specs import LabelForm

_RESAMPLES = 400
_QUARTERS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Form:
    """The traits of one form of labels. Code asks these, and does not compare the form's name."""

    one_class: bool = False
    """A record's label is the number of its one class."""
    exclusive: bool = False
    """The model chooses one of the named classes, for the record or for each of its pixels."""
    columns: bool = False
    """A record's label is a row, with a value and an output for each name."""
    yes_or_no: bool = False
    """Those values are 0 or 1, and a record may have none of the labels."""
    continuous: bool = False
    """Those values are quantities in some unit, so the outputs are no logits."""
    generates: bool = False
    """A record is a text that the model learns to write, or fill in, so it is its own label."""
    encodes_prompt: bool = False
    """An encoder reads the tokens before the first label, and a decoder writes the rest."""
    fills_gaps: bool = False
    """The model guesses hidden tokens from those on both sides."""
    tags: bool = False
    """A record's label has a class for each of its tokens."""
    masks: bool = False
    """A record's label is a map of classes that has to stay aligned with its picture."""
    costly: bool = False
    """The model answers at every position of a record, which takes much time and memory."""
    outputs: str = "classes"
    """What a message calls the outputs."""
    guessing: str = "one answer for all"
    """What a message calls the best answer that ignores the inputs."""
    hub_head: str | None = None
    """The end of the name of transformers' `AutoModelFor` class, if that is no classifier."""
    picture_network: str | None = None
    """The built-in network for pictures, if the usual ones cannot give such outputs."""

    @property
    def causal(self) -> bool:
        """Whether the model takes a text as it is, and continues it."""
        return self.generates and not (self.encodes_prompt or self.fills_gaps)

    def suits(self, labels: LabelForm) -> bool:
        """Whether an attack for those `labels` applies. All language models give like outputs."""
        return FORMS[labels] is self or (FORMS[labels].causal and self.generates)


FORMS: dict[LabelForm, Form] = {
    "class": Form(one_class=True, exclusive=True, guessing="naming the commonest class"),
    "flags": Form(columns=True, yes_or_no=True, outputs="labels"),
    "numbers": Form(columns=True, continuous=True, outputs="number(s)"),
    "tokens": Form(generates=True, costly=True, hub_head="CausalLM"),
    "pixels": Form(
        exclusive=True,
        masks=True,
        costly=True,
        hub_head="SemanticSegmentation",
        picture_network="unet",
    ),
    "answers": Form(generates=True, encodes_prompt=True, costly=True, hub_head="Seq2SeqLM"),
    "gaps": Form(generates=True, fills_gaps=True, costly=True, hub_head="MaskedLM"),
    "tags": Form(
        exclusive=True,
        tags=True,
        costly=True,
        outputs="tags",
        guessing="naming the commonest tag",
        hub_head="TokenClassification",
    ),
}


class Task(ABC):
    """Subclass it, and name the class with `--task path.py:Name`. Only two methods are required.

    `outputs` is what `forward` gave, records x outputs, and `labels` is `Records.labels`.
    """

    labels: ClassVar[LabelForm] = "numbers"
    """`class`: a whole number. `flags`: a row of 0 and 1. `numbers`: a row of numbers.
    `tokens` and `pixels`: a class for each of those, or -100 where it has no loss.
    `answers`, `gaps` and `tags`: the same for each token of an encoder-decoder, a masked language
    model and a token classifier."""
    standardised: ClassVar[bool] = False
    """Whether a simulated run scales such numbers to mean 0 and variance 1."""
    quality_name: ClassVar[str] = "quality"
    more_metrics: ClassVar[tuple[Metric, ...]] = ()
    """Those that an audit reports beside `quality` and `loss`, each with its code."""

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """All that an audit reports. The first is the main one, whose value is the `quality`."""
        return *OF_ANY_TASK, *self.more_metrics

    @property
    def form(self) -> Form:
        """The traits that follow from `labels`, such as `form.one_class`."""
        return FORMS[self.labels]

    @property
    def measures_accuracy(self) -> bool:
        """Whether `quality` is the share of the records that the model gets right."""
        return self.quality_name == "accuracy"

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each record's loss, 0 or more. Training follows the gradient of their mean."""

    @abstractmethod
    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        """How well the model does on these records, where 1 is perfect."""

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        """The outputs of the `network` for a `batch`."""
        return cast(Tensor, called(network, batch))

    def precise_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The losses for attacks, from float64 outputs, in a form that keeps tiny ones apart."""
        return self.losses(outputs, labels.double() if labels.is_floating_point() else labels)

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Falls as the loss rises, and is about normal from one model to the next."""
        losses = self.precise_losses(outputs, labels)
        if (losses < -_ROUNDING).any():
            raise InputError(
                f"The task {type(self).__name__} gives a loss below 0, which would hide a leak.",
                "Subtract each record's lowest possible loss, as a deviance does.",
            )
        return -losses.clamp_min(torch.finfo(torch.float32).eps ** 2).log()

    def loss_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The gradient of each record's loss at its outputs."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            return torch.autograd.grad(self.precise_losses(outputs, labels).sum(), outputs)[0]

    def measure(self, outputs: Tensor, labels: Tensor) -> Figure:
        """The `quality`, with a bootstrap interval."""
        generator, count = torch.Generator().manual_seed(0), len(labels)
        draws = (torch.randint(count, (count,), generator=generator) for _ in range(_RESAMPLES))
        value = self.quality(outputs, labels)
        values = [value, *(self.quality(outputs[rows], labels[rows]) for rows in draws)]
        value, *_ = finite = np.nan_to_num(values, posinf=0, neginf=0)
        low, high = np.quantile(finite, [0.025, 0.975])
        return Figure(value=value, low=min(low, value), high=max(high, value))

    def figures(self, held: HeldOut) -> Figures:
        """Each of the `metrics` on those `held` records, by name. None where it is undefined."""
        return {
            "quality": held.resampled(self.quality),
            "loss": held.resampled(lambda *given: float(self.precise_losses(*given).mean())),
            **{each.name: held.resampled(each.code) for each in self.more_metrics if each.code},
        }

    def baseline(self, labels: Tensor) -> float:
        """The quality of the best answer that ignores the inputs."""
        return 0

    def blank_loss(self, labels: Tensor, outputs: int) -> float:
        """The mean loss of a model whose `outputs` are all 0 on these `labels`."""
        zeros = torch.zeros(len(labels), outputs, dtype=torch.float64)
        return float(self.precise_losses(zeros, labels).mean())

    def groups(self, labels: Tensor, among: Tensor) -> Ints:
        """A group for each record, by which clients are skewed and a leak is broken down.

        That is its class, its rarest flag, or the quarter in which its first number lies. What is
        rare, and where the quarters end, is taken from the labels `among`.
        """
        if self.form.one_class:
            return labels.numpy()
        if self.form.continuous:
            ends = np.quantile(among[:, 0].numpy(), [0.25, 0.5, 0.75])
            return np.searchsorted(ends, labels[:, 0].numpy())
        counts = torch.where(labels > 0, among.sum(dim=0), torch.inf)
        return torch.where(labels.any(dim=1), counts.argmin(dim=1), labels.shape[1]).numpy()

    def group_names(self, names: Sequence[str]) -> Sequence[str]:
        """The names of those groups, given the `names` of the classes, flags or numbers."""
        if self.form.continuous:
            return _QUARTERS
        return (*names, "no label") if self.form.yes_or_no else names


def called(network: nn.Module, batch: Records) -> Any:
    """Hands a record's tensors to a network, in the form that its `forward` takes.

    That is by name, in order, or as one dict or tuple. A tuple's tensors are named 0, 1 and so on.
    """
    parameters = inspect.signature(network.forward).parameters
    in_order = [each for each in parameters.values() if each.kind <= each.VAR_POSITIONAL]
    required = [p for p in in_order if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    if not (batch.name or batch.fields):
        # A tuple of plain numbers, such as a user's and an item's, is stored as one row.
        apart = len(required) > 1 and batch.stored.shape[1:] == (len(required),)
        return network(*batch.inputs.unbind(1)) if apart else network(batch.inputs)
    named = {batch.name: batch.inputs, **batch.fields}
    if batch.name == "0":
        as_one = len(in_order) == 1 and in_order[0].kind != in_order[0].VAR_POSITIONAL
        return network(tuple(named.values())) if as_one else network(*named.values())
    if batch.name and (batch.name in parameters or not required):
        return network(**named)
    if len(required) == 1 and named.keys().isdisjoint(parameters):
        return network(named)
    return network(batch.inputs, **batch.fields)
