import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cia_cli.federation.protocol import Federation, draw_schedule
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.schema.profile import FederationOptions, TrainingOptions
from cia_cli.training.recipe import Recipe
from tests.samples import CPU, random_records

OPTIONS = TrainingOptions(local_epochs=2, batch_size=8, learning_rate=0.02, momentum=0.9)
SCHEDULE = [("a", "b", "c"), ("a", "c"), ("b", "c")]


def federation(shape, schedule=SCHEDULE, model="cnn"):
    sizes = {"a": 5, "b": 12, "c": 25}
    clients = {name: random_records(size, shape, seed=size) for name, size in sizes.items()}
    architecture = choose_architecture(model, shape, 4)
    start = initial_weights(architecture, 0, CPU)
    return Federation(
        architecture, lambda number, name: clients[name], schedule, Recipe(OPTIONS), 7, CPU
    ), start


def textbook_cnn(channels, start):
    model = nn.Sequential(
        *(nn.Conv2d(channels, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 4)),
    )
    model.load_state_dict(dict(zip(model.state_dict(), start.values(), strict=True)))
    return model


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.parametrize("channels", [1, 3])
def test_fedavg_equals_a_hand_written_loop(channels):
    fedavg, start = federation((channels, 20, 20))
    model = textbook_cnn(channels, start)
    for round in fedavg.rounds(start):
        before = flat(model.parameters())
        total, mean = sum(len(fedavg.records(1, name)) for name in round.participants), 0
        for update in round.updates:
            records, local = fedavg.records(1, update.client), copy.deepcopy(model)
            sgd = torch.optim.SGD(local.parameters(), lr=0.02, momentum=0.9)
            for epoch in range(2):
                order = fedavg.job(start, round.number, update.client, records).order(epoch)
                for rows in order.split(8):
                    sgd.zero_grad()
                    logits = local(records.stored[rows] / 255 * 2 - 1)
                    nn.functional.cross_entropy(logits, records.labels[rows]).backward()
                    sgd.step()

            expected = flat(local.parameters())
            error = (flat(update.load().values()) - expected).norm()
            assert error < 0.01 * (expected - before).norm()
            mean = mean + expected * len(records) / total
        nn.utils.vector_to_parameters(mean, model.parameters())
        assert (flat(round.result().values()) - mean).norm() < 0.01 * (mean - before).norm()
    assert round.number == 3


def test_fedavg_gives_the_weights_of_flowers_fedavg():
    """Flower's own server and strategy run in this process, with plain PyTorch clients."""
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import Server, SimpleClientManager, strategy

    fedavg, start = federation((1, 8, 8), [("a", "b", "c")] * 3, "mlp")

    def as_weights(parameters):
        return dict(zip(start, map(torch.tensor, parameters_to_ndarrays(parameters)), strict=True))

    def as_parameters(weights):
        return ndarrays_to_parameters([weights[name].numpy() for name in start])

    def client(name):
        def fit(instructions, timeout, group_id):
            network = build(fedavg.architecture, as_weights(instructions.parameters), CPU).train()
            sgd = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
            records = fedavg.records(group_id, name)
            job = fedavg.job(start, group_id, name, records)
            for rows in (rows for epoch in range(2) for rows in job.order(epoch).split(8)):
                sgd.zero_grad()
                batch = records[rows]
                nn.functional.cross_entropy(network(batch.inputs), batch.labels).backward()
                sgd.step()
            local = as_parameters(network.state_dict())
            return FitRes(Status(Code.OK, ""), local, len(records), {})

        return SimpleNamespace(cid=name, fit=fit)

    theirs = strategy.FedAvg(fraction_evaluate=0, initial_parameters=as_parameters(start))
    server = Server(client_manager=SimpleClientManager(), strategy=theirs)
    server.set_max_workers(1)
    for name in "abc":
        server.client_manager().register(client(name))
    server.fit(3, None)

    *_, last = fedavg.rounds(start)
    torch.testing.assert_close(last.result(), as_weights(server.parameters), rtol=0, atol=1e-6)
    assert (flat(last.result().values()) - flat(start.values())).abs().max() > 0.01


def test_a_clients_update_does_not_depend_on_who_trained_before_it():
    updates = []
    for participants in [("a", "b", "c"), ("c",)]:
        fedavg, start = federation((1, 8, 8), [participants])
        updates.append(next(fedavg.rounds(start)).updates[-1].load())
    torch.testing.assert_close(*updates, rtol=0, atol=0)


@pytest.mark.parametrize(("fraction", "size"), [(1, 10), (0.3, 3), (0.01, 1)])
def test_schedule_draws_the_fraction_and_reaches_every_client(fraction, size):
    options = FederationOptions(fraction=fraction, rounds=200)
    schedule = draw_schedule(list("abcdefghij"), options, seed=0)
    assert {len(set(participants)) for participants in schedule} == {size}
    assert len(Counter(client for participants in schedule for client in participants)) == 10
