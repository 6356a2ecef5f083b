"""Melis et al.'s experiment: a property that only the attacker and the target hold.

The first client attacks and the second is the target. In some rounds the target's records have
the property. In the others, and at every other client, none has.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from cia_cli.base.arrays import Flags, Ints
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.core.records import Records
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.federation.batches import Pool, sample
from cia_cli.schema.profile import Profile, TrainingOptions
from cia_cli.training.defences import Learner
from cia_cli.training.steps import batch_loss

ATTACKER, TARGET = 0, 1
_FEWEST = 10


@dataclass(frozen=True, eq=False)
class Scenario:
    clients: tuple[str, ...]
    holdings: dict[str, Ints]
    """Each client's rows of the data set, in content order."""
    has_property: Flags
    labels: Ints
    profile: Profile

    @classmethod
    def arrange(cls, profile: Profile, dataset: Dataset, truth: Truth) -> tuple["Scenario", Truth]:
        assert dataset.has_property is not None
        if len(truth.clients) < 2:
            raise InputError(
                "Property inference needs an attacker and a target.", "Use --clients 2 or more."
            )
        flags = dataset.has_property.copy()
        if profile.scenario.shuffle:
            order = dataset.in_content_order(np.arange(len(flags)))
            flags[order] = derive_rng(profile.seed, "shuffled property").permutation(flags[order])
        if dataset.sites is None:
            truth = _with_property_at_two_clients(dataset, truth, flags, profile.seed)
        holdings = holdings_of(dataset, truth)
        scenario = cls(truth.clients, holdings, flags, dataset.label_groups, profile)
        scenario._require_enough()
        return scenario, truth

    @property
    def size(self) -> int:
        """The records that a client trains on in a round."""
        by_batch = self.profile.federation.protocol == "sgd"
        return self.profile.training.batch_size if by_batch else self.profile.scenario.records

    def present(self, number: int) -> bool:
        """Whether the target's records have the property in that round, if it takes part."""
        options = self.profile.scenario
        if options.present:
            return any(first <= number <= last for first, last in options.present)
        return bool(derive_rng(self.profile.seed, "property", number).random() < options.share)

    def rows(self, number: int, client: str) -> Ints:
        rng = derive_rng(self.profile.seed, "batch", number, client)
        own = self.holdings[client]
        if client == self.clients[TARGET]:
            return own[self.pools[TARGET].draw(self.size, self.present(number), rng)]
        having, lacking = own[self.has_property[own]], own[~self.has_property[own]]
        if client != self.clients[ATTACKER]:
            return sample(lacking, self.size, rng)
        if not self.profile.scenario.active:
            return sample(own, self.size, rng)
        pairs = [sample(rows, -(-self.size // 2), rng) for rows in (having, lacking)]
        return np.stack(pairs, axis=1).ravel()[: self.size]

    @cached_property
    def pools(self) -> list[Pool]:
        """The attacker's and the target's."""
        both = (self.holdings[client] for client in self.clients[: TARGET + 1])
        question = self.profile.scenario.fraction, self.profile.scenario.match_labels
        return [Pool(self.has_property[rows], self.labels[rows], *question) for rows in both]

    def _require_enough(self) -> None:
        name, total = self.profile.data.property, int(self.has_property.sum())
        for place, (client, rows) in enumerate(self.holdings.items()):
            having = int(self.has_property[rows].sum())
            who = {ATTACKER: "the attacker", TARGET: "the target"}.get(place, f"client {client}")
            if place <= TARGET and having < _FEWEST:
                raise InputError(
                    f"The property {name} is too rare: {total:,} of {len(self.labels):,} records "
                    f"have it, and {who} gets {having} where it needs {_FEWEST}.",
                    "Choose a commoner property, or give more data.",
                )
            if len(rows) - having < (_FEWEST if place <= TARGET else 1):
                raise InputError(
                    f"Records without the property {name} are too rare: {who} gets "
                    f"{len(rows) - having}.",
                    "Choose a rarer property, use fewer clients, or give more data.",
                )


def holdings_of(dataset: Dataset, truth: Truth) -> dict[str, Ints]:
    members = dataset.in_content_order(np.flatnonzero(truth.member))
    members = members[np.argsort(truth.owner[members], kind="stable")]
    ends = np.cumsum(np.bincount(truth.owner[members], minlength=len(truth.clients)))
    return dict(zip(truth.clients, np.split(members, ends[:-1]), strict=True))


def _with_property_at_two_clients(dataset: Dataset, truth: Truth, flags: Flags, seed: int) -> Truth:
    """A group goes as a whole, unless that leaves one of the two with none: a person's own."""
    rows = dataset.in_content_order(np.flatnonzero(truth.member & flags))
    unit = np.arange(len(rows))
    if dataset.groups is not None and len(np.unique(dataset.groups[rows])) > 1:
        unit = np.unique(dataset.groups[rows], return_inverse=True)[1]
    owner = truth.owner.copy()
    owner[rows] = derive_rng(seed, "holders").permutation(unit.max(initial=0) + 1)[unit] % 2
    return replace(truth, owner=owner)


def active_learner(weight: float, options: TrainingOptions, records: int) -> Learner:
    """Makes the shared model learn to tell the property (Melis et al., arXiv 1805.04049).

    It hangs a private head for the property on the model's last features, and sends the gradient of
    (1 - a) x the main loss + a x the property's. Its records take turns: those at even places have
    the property, and the others lack it.

    Departure: the paper's formula gives a to the main loss. Its experiments do as we do.
    """
    head: nn.Linear | None = None

    def backward(network: nn.Module, batch: Records) -> None:
        nonlocal head
        dense = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        if not dense:
            raise InputError(
                "The active attack needs a model that ends in a dense layer.", "Leave out --active."
            )
        seen: list[torch.Tensor] = []
        with dense[-1].register_forward_pre_hook(lambda layer, given: seen.append(given[0])):
            main = batch_loss(network, batch)
        features = seen[-1].flatten(1)
        head = head or nn.Linear(features.shape[1], 2).to(features.device)
        has_property = 1 - torch.arange(len(batch), device=features.device) % 2
        secret = nn.functional.cross_entropy(head(features), has_property)
        head.zero_grad()
        ((1 - weight) * main + weight * secret).backward()
        with torch.no_grad():
            for parameter in head.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad, alpha=options.learning_rate)

    even = max(options.batch_size // 2 * 2, 2)
    return Learner(lambda: torch.arange(records).split(even), backward)
