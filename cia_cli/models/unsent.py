"""The tensors that a recording lacks, such as the frozen base under an adapter."""

from collections.abc import Collection

import torch

from cia_cli.base.errors import InputError, listed
from cia_cli.core.weights import Weights, unchanged
from cia_cli.models import custom
from cia_cli.models.architecture import skeleton, weights_of
from cia_cli.models.names import UNUSED, matched
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.manifest import Architecture


def unsent_tensors(architecture: Architecture, names: Collection[str], base: Weights) -> Weights:
    """From the user's `base` file, or else from the model, if it is made the same each time.

    On a base that is drawn anew the attacks would find nothing, which would look like privacy.
    """
    wanted = skeleton(architecture).state_dict()
    found = {name: base[own] for own, name in matched(base, wanted).items() if name in names}
    if base and not found:
        raise InputError(
            "model.base has none of the tensors that the recording lacks.",
            "Give the weights of the whole model as its training began, or leave it out.",
        )
    if rest := [name for name in names if name not in found]:
        first, second = (_made(architecture, seed) for seed in (0, 1))
        same = unchanged({name: first[name] for name in rest}, second)
        if drawn := [name for name in rest if name not in same and UNUSED not in name]:
            raise InputError(
                f"The weights do not fit the model {architecture.name}: they lack "
                f"{listed(drawn, 4)}, which it draws at random.",
                "If they are only the part that trained, give the rest in a safetensors file with "
                "--set model.base=FILE, or have the model load it. Otherwise check --model.",
            )
        found |= {name: first[name] for name in rest}
    return {name: tensor.to(wanted[name].dtype) for name, tensor in found.items()}


def _made(architecture: Architecture, seed: int) -> Weights:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return weights_of(NETWORKS.get(architecture.name, custom.create)(architecture))
