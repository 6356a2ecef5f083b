"""Loads a model of transformers once, and hands out copies that share its tensors."""

import copy
import inspect
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn

from cia_cli.base.hub import model_from_hub, stamp_of

# transformers marks the layers and the tensors that need no first values.
_HAS_VALUES = "_is_hf_initialized"


@dataclass(frozen=True)
class Request:
    kind: str = field(compare=False)
    """The class of transformers that loads it."""
    model: str
    config: Any = field(compare=False)
    dtype: torch.dtype = torch.float32

    def load(self) -> "Loaded":
        """A model of its own, for one who writes into its tensors."""
        # What the load draws must not move the caller's generator, since a later one is skipped.
        with torch.random.fork_rng([]):
            given = self.kind, self.model, self.config, self.dtype
            network, report = model_from_hub(*given, ignore_mismatched_sizes=True)
        misshapen = {each[0] for each in report["mismatched_keys"]}
        return Loaded(network, frozenset({*report["missing_keys"], *misshapen}))

    def shared(self) -> "Loaded":
        """The same model for the same request, until its files change."""
        import transformers

        # An Auto class and the class that it picks load the same.
        kind = getattr(transformers, self.kind, None)
        picked = getattr(kind, "_model_mapping", {}).get(type(self.config), kind)
        return _shared(self, picked, self.config.to_json_string(), stamp_of(self.model))


@dataclass(frozen=True)
class Loaded:
    network: Any
    new: frozenset[str]
    """The tensors that its files lack, or hold in another shape."""

    def copy(self) -> Any:
        """With the `new` tensors drawn afresh. Call `own` before writing into any other."""
        shared = {id(each): _alias(each) for each in self.network.parameters()}
        network = copy.deepcopy(self.network, shared)
        if self.new:
            for name, tensor in network.named_parameters(remove_duplicate=False):
                if name in self.new:
                    own(tensor)
                    vars(tensor).pop(_HAS_VALUES, None)
            for layer in network.modules():
                vars(layer).pop(_HAS_VALUES, None)
            network.initialize_weights()
        return network

    @cached_property
    def counts_from_0(self) -> bool:
        """Whether it takes positions, and numbers the tokens from 0 when it is given none."""
        network = self.network
        takes_them = "position_ids" in inspect.signature(network.forward).parameters
        if network.config.is_encoder_decoder or not takes_them:
            return False
        tokens, positions = torch.arange(4, 8)[None], torch.arange(4)[None]
        with torch.no_grad():
            given = network(tokens, position_ids=positions)
            return torch.equal(network(tokens).logits, given.logits)


def own(tensor: torch.Tensor) -> None:
    """Gives it memory of its own, in float32, so that it can be written without rounding."""
    tensor.data = tensor.data.to(torch.float32 if tensor.is_floating_point() else None, copy=True)


@lru_cache(maxsize=2)
def _shared(request: Request, *version: object) -> Loaded:
    return request.load()


def _alias(tensor: nn.Parameter) -> nn.Parameter:
    alias = nn.Parameter(tensor.data, tensor.requires_grad)
    vars(alias)[_HAS_VALUES] = True
    return alias
