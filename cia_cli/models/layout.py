"""What each tensor of a state dict is: trained, tied to another, frozen, or a buffer."""

from dataclasses import dataclass

from torch import nn

from cia_cli.core.weights import Weights
from cia_cli.models.architecture import skeleton
from cia_cli.models.custom import once_for
from cia_cli.schema.manifest import Architecture


@dataclass(frozen=True)
class Layout:
    trained: tuple[str, ...]
    """Each trainable tensor, under the first of its names."""
    aliases: dict[str, str]
    frozen: tuple[str, ...]
    embedding: str | None
    """The largest table of words that is trained."""
    padding: int | None
    has_statistics: bool
    """Whether training also gathers statistics, as BatchNorm does."""

    @classmethod
    def of(cls, architecture: Architecture) -> "Layout":
        network = skeleton(architecture)
        return once_for(network, cls, lambda: cls._read(network))

    @classmethod
    def _read(cls, network: nn.Module) -> "Layout":
        first = {parameter: name for name, parameter in network.named_parameters()}
        every, sent = dict(network.named_parameters(remove_duplicate=False)), network.state_dict()
        every = {name: each for name, each in every.items() if name in sent}
        embeddings = (m for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        tables = (layer for layer in embeddings if layer.weight.requires_grad)
        table = max(tables, key=lambda layer: len(layer.weight), default=None)
        return cls(
            trained=tuple(name for each, name in first.items() if each.requires_grad),
            aliases={name: first[each] for name, each in every.items() if first[each] != name},
            frozen=tuple(name for name, each in every.items() if not each.requires_grad),
            embedding=first[table.weight] if table else None,  # type: ignore[index]
            padding=table.padding_idx if table else None,
            has_statistics=mixes_records(network),
        )

    def tied(self, weights: Weights) -> Weights:
        """With every further name of a tensor brought up to date."""
        return weights | {alias: weights[name].clone() for alias, name in self.aliases.items()}


def mixes_records(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules())
