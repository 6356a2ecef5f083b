"""The lines with which Opacus trains a client as `dp-sgd` did."""

from collections.abc import Callable

from cia_cli.plugin import ClientNumbers, Handover, Outline, Workload

from . import DpSgdOptions
from .accounting import spent

_OPTIMISERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
_LINES = '''\
import itertools
import math

import torch
from opacus import PrivacyEngine

NOISE = {noises}
STEPS = {steps}
# Keep a client's engine over all its rounds, so that engine.get_epsilon({delta}) counts them.
engine = PrivacyEngine(accountant="prv")


def train_round(model, dataset, mean_loss, client, number):
    """What a client does in the round of that number, counting from 1."""
    if sum(steps for _, _, steps in engine.accountant.history) >= STEPS.get(client, 0):
        raise RuntimeError("The noise is set for no more steps, so this client must sit out.")
    optimiser = torch.optim.{optimiser}
    private, optimiser, loader = engine.make_private(
        module=model.train(),
        optimizer=optimiser,
        data_loader=torch.utils.data.DataLoader(dataset, batch_size={batch_size}),
        noise_multiplier=NOISE[client],
        max_grad_norm={clip},
        poisson_sampling=True,
    )
    for inputs, labels in {batches}:
        optimiser.zero_grad()
        mean_loss(private(inputs), labels).backward()
        optimiser.step()
    private.to_standard_module()
'''
_HOLDS = (
    "The epsilon is for adding or removing one record, over the whole training. It holds against "
    "everyone but the record's own client, if the clients' sizes and the preprocessing are "
    "public. A client with another number of records, or with more steps, needs other noise."
)


def for_opacus(
    options: DpSgdOptions, outline: Outline, noise: Callable[[Workload], float]
) -> Handover:
    training, clients, epsilons = outline.training, [], []
    for client, work in outline.workloads.items():
        # Opacus counts an epoch's batches in this way, which for some, such as 93, is one short.
        batches, multiplier = int(1 / (1 / work.batches)), noise(work)
        steps = outline.turns[client] * (1 if outline.by_batch else batches * training.local_epochs)
        clients.append(
            ClientNumbers(
                client=client,
                records=work.records,
                noise_multiplier=multiplier,
                clip=options.clip,
                batch_size=work.batch_size,
                sample_rate=1 / work.batches,
                steps=steps,
            )
        )
        if multiplier:
            epsilons.append(spent(multiplier, 1 / batches, steps, options.delta).epsilon)
    epochs = f"itertools.chain.from_iterable([loader] * {training.local_epochs})"
    lines = _LINES.format(
        noises={each.client: each.noise_multiplier for each in clients},
        steps={each.client: each.steps for each in clients},
        delta=options.delta,
        optimiser=_optimiser(outline),
        batch_size=training.batch_size,
        clip=options.clip,
        batches="itertools.islice(loader, 1)" if outline.by_batch else epochs,
    )
    holds = _HOLDS if epsilons else "The lines clip and add no noise, so no epsilon holds."
    return Handover(
        defence="dp-sgd",
        stack="Opacus",
        clients=clients,
        epsilon=max(epsilons, default=None),
        delta=options.delta if epsilons else None,
        holds=" ".join([holds, *_left_to_the_user(outline)]),
        lines=lines if training.schedule == "cosine" else lines.replace("import math\n", "", 1),
    )


def _optimiser(outline: Outline) -> str:
    training, rounds = outline.training, len(outline.schedule)
    given = ["model.parameters()", "lr=" + repr(training.learning_rate)]
    if training.schedule == "cosine":
        given[1] += f" * (1 + math.cos(math.pi * (number - 1) / {rounds})) / 2"
    if training.optimiser == "sgd" and training.momentum and not outline.by_batch:
        given.append(f"momentum={training.momentum}")
    if training.weight_decay is not None:
        given.append(f"weight_decay={training.weight_decay}")
    return f"{_OPTIMISERS[training.optimiser]}(\n        {', '.join(given)}\n    )"


def _left_to_the_user(outline: Outline) -> list[str]:
    training = outline.training
    sentences = {
        f"The server adds up the clients' changes, with a momentum of {training.momentum:g}.": (
            outline.by_batch
        ),
        f"Freeze all but {', '.join(training.train_only)} first.": training.train_only,
        f"Have the data set augment its records, as {training.augment} does.": (
            training.augment != "none"
        ),
        "Each client has the noise for as many rounds as the simulation drew it in, and the lines "
        "refuse more.": min(outline.turns.values()) < len(outline.schedule),
        "The lines leave out FedProx's pull.": training.proximal,
    }
    return [sentence for sentence, applies in sentences.items() if applies]
