"""Tries a model on a few records, so that a mismatch is a message before any work."""

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import users_code
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.manifest import Architecture

_RECORDS, _WILD = 64, 100


def outputs_of(
    architecture: Architecture, weights: Weights, records: Records, runtime: Runtime
) -> int:
    """The number of classes that the model answers with."""
    network, batch = build(architecture, weights, runtime), records[:_RECORDS].to(runtime.device)
    shape, name = tuple(batch.stored.shape[1:]), architecture.name
    remedy = "Check --model, and that --preprocess or --input gives what the model takes."
    with torch.no_grad(), users_code(f"Running {name} on records of shape {shape}", remedy):
        logits = network(batch.inputs)
        if logits.ndim != 2 or len(logits) != len(batch):
            raise ValueError(f"it gave shape {tuple(logits.shape)} for {len(batch)} records")
        if not torch.allclose(logits, network(batch.inputs), rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                f"{name} answers differently each time, even in evaluation mode.",
                "Switch off its randomness there, as with dropout(x, training=self.training).",
            )
        scales = (_WILD, -_WILD) if batch.inputs.is_floating_point() else (1,)
        wild = (
            torch.cat([network(batch.inputs * scale) for scale in scales])
            if name not in NETWORKS
            else None
        )
    if (
        wild is not None
        and architecture.output == "logits"
        and _look_like_probabilities(logits, wild)
    ):
        raise InputError(
            f"{name} gives probabilities. Taken for logits, they would hide a leak.",
            "Add --set model.output=probabilities, or leave out the last softmax or sigmoid.",
        )
    return int(logits.shape[1])


def require_outputs(outputs: int, classes: tuple[str, ...], name: str) -> None:
    if outputs < len(classes):
        raise InputError(
            f"{name} answers with {outputs} classes, and the data has {len(classes)}.",
            "Check --label. A factory that requires `classes` is told their number.",
        )


def _look_like_probabilities(logits: torch.Tensor, wild: torch.Tensor) -> bool:
    if not ((logits >= 0) & (logits <= 1)).all():
        return False
    if logits[:, 0].any():
        return bool(torch.allclose(logits.sum(dim=1), logits.new_ones(1), atol=1e-4))
    # One output. Its logit could lie in that range by chance, but not on wild inputs too.
    return bool(((wild >= 0) & (wild <= 1)).all())
