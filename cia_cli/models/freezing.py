"""`training.train_only`: the parts of a model that train."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from cia_cli.base.errors import InputError


def freeze_all_but(network: nn.Module, patterns: Sequence[str]) -> nn.Module:
    """A pattern is the name of a tensor or of a layer, with `*` for any text."""
    tensors, kept = dict(network.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        forms = pattern, f"{pattern.rstrip('.')}.*"
        matching = {t for name, t in tensors.items() if any(fnmatchcase(name, f) for f in forms)}
        if not any(tensor.requires_grad for tensor in matching):
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors))
            raise InputError(
                f"training.train_only has '{pattern}', which matches nothing that can be trained.",
                f"The model's last layers are: {', '.join(layers[-12:])}. A * stands for any text.",
            )
        kept |= matching
    for tensor in set(tensors.values()) - kept if patterns else ():
        tensor.requires_grad_(False)
    return network
