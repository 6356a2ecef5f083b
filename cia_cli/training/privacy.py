"""What would void a promise of differential privacy, though every gradient is noised."""

import torch

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.manifest import Architecture
from cia_cli.tasks.catalogue import task_of

_RECORDS = 8


def voids_privacy(
    architecture: Architecture, weights: Weights, records: Records, runtime: Runtime
) -> str | None:
    """Runs the model in training mode on batches that share only their first record."""
    if architecture.name in NETWORKS:
        return None
    size = min(_RECORDS, len(records) // 2)
    batches = records[:size], records[:1] + records[size : 2 * size - 1], records[: size // 2]
    answers, states = [], []
    for batch in batches:
        network = build(architecture, weights, runtime).train()
        with runtime.seeded(0), torch.no_grad():
            answers.append(task_of(network).forward(network, batch.to(runtime.device))[0])
        states.append(network.state_dict())
    for name, tensor in states[0].items():
        if not all(torch.equal(tensor, other[name]) for other in states[1:]):
            return f"its forward pass writes the records into {name}, which is sent without noise"
    if not torch.allclose(answers[0], answers[1], rtol=1e-3, atol=1e-4, equal_nan=True):
        return "its answer for one record depends on the others in the batch, so clipping fails"
    return None
