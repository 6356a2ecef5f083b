"""The lines for the user's own stack are run as they are, against the real libraries."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dp_accounting import gaussian_mechanism
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.utils.data import TensorDataset

from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.plugin import Outline
from cia_cli.schema.profile import TrainingOptions, load_profile
from cia_cli.tasks.plain import Classification
from cia_plugins.defences import DpSgdOptions, NoiseOptions
from cia_plugins.defences.dp_sgd import DpSgd
from cia_plugins.defences.noise import ClientNoise, ServerNoise
from tests.samples import CPU, QUICK

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SIZES, WEIGHTS = {"north": 40, "it's {south}": 24}, 20_000
BOTH = [tuple(SIZES)] * 3


@pytest.fixture(autouse=True)
def _as_in_an_app(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def run(handover):
    exec(handover.lines, names := {})
    return SimpleNamespace(**names)


def by_opacus(handover, client, rounds):
    """The engine, and how far the weights moved. The inputs are 0, so only noise moves them."""
    lines, model = run(handover), nn.Linear(WEIGHTS, 1, bias=False)
    records = TensorDataset(torch.zeros(client.records, WEIGHTS), torch.zeros(client.records, 1))
    start = model.weight.detach().clone()
    with CPU.seeded(0):
        for number in range(1, rounds + 1):
            lines.train_round(model, records, nn.functional.mse_loss, client.client, number)
    return lines.engine, float((model.weight.detach() - start).std())


@pytest.mark.parametrize(
    ("by_batch", "training", "squares"),
    [
        (False, {"momentum": 0, "schedule": "cosine"}, (1 + 0.75**2 + 0.25**2) / 3),
        (True, {"momentum": 0.9}, 1),
    ],
)
def test_opacus_spends_the_stated_epsilon_and_adds_the_stated_noise(by_batch, training, squares):
    options = TrainingOptions(local_epochs=2, batch_size=10, learning_rate=0.5, **training)
    outline = Outline(options, SIZES, BOTH, by_batch)
    handover = DpSgd(DpSgdOptions(epsilon=3, clip=2)).handover(outline)
    epsilons = []
    for client in handover.clients:
        engine, moved = by_opacus(handover, client, 3)
        assert engine.accountant.history == [
            (client.noise_multiplier, client.sample_rate, client.steps)
        ]
        each = 0.5 * 2 * client.noise_multiplier / (client.records * client.sample_rate)
        assert moved == pytest.approx(each * (client.steps * squares) ** 0.5, rel=0.02)
        epsilons.append(engine.get_epsilon(handover.delta))
    assert max(epsilons) == pytest.approx(handover.epsilon, rel=0.002)
    assert 2.9 < handover.epsilon <= 3


def test_opacus_gets_the_runs_optimiser_and_clipping_alone_has_no_epsilon():
    options = TrainingOptions(optimiser="adamw", weight_decay=0, batch_size=40, local_epochs=1)
    outline = Outline(options, SIZES, BOTH, by_batch=False)
    handover = DpSgd(DpSgdOptions()).handover(outline)
    # Adam's first step has the length of the rate, whatever the gradient.
    assert by_opacus(handover, handover.clients[0], 1)[1] == pytest.approx(0.01, rel=0.01)
    with pytest.raises(RuntimeError, match="must sit out"):
        by_opacus(handover, handover.clients[0], len(BOTH) + 1)
    assert DpSgd(DpSgdOptions(noise=0)).handover(outline).epsilon is None


def arrays(value):
    return ArrayRecord({"weight": Array(np.full(WEIGHTS, value, dtype=np.float32))})


def reply(message, records):
    """An update of length 141, of which a clip of 2 leaves 0.01414 in each weight."""
    content = {"arrays": arrays(1), "metrics": MetricRecord({"num-examples": records})}
    return Message(RecordDict(content), reply_to=message)


def assert_clipped_and_noised(result, deviation, handover):
    (weights,) = result.to_numpy_ndarrays()
    assert weights.std() == pytest.approx(deviation, rel=0.03)
    assert weights.mean() == pytest.approx(2 / WEIGHTS**0.5, abs=5 * deviation / WEIGHTS**0.5)
    # Three rounds, in each of which other data can move an update by twice the clip.
    exact = gaussian_mechanism.get_epsilon_gaussian(0.15 / 2 / 3**0.5, handover.delta)
    assert exact <= handover.epsilon <= 1.03 * exact


NOISE = NoiseOptions(clip=2, noise=0.15)
OUTLINE = Outline(TrainingOptions(), SIZES, BOTH, by_batch=False)


def test_flowers_mod_adds_the_noise_of_client_noise():
    handover = ClientNoise(NOISE).handover(OUTLINE)
    asked = Message(RecordDict({"arrays": arrays(0)}), 1, "train")
    sent = run(handover).mod(asked, None, lambda message, context: reply(message, 40))
    simulated = ClientNoise(NOISE).send(torch.ones(10 * WEIGHTS))
    assert_clipped_and_noised(sent.content["arrays"], float(simulated.std()), handover)


def test_flowers_wrapper_adds_the_noise_of_server_noise_to_a_weighted_mean():
    handover, sizes = ServerNoise(NOISE).handover(OUTLINE), list(SIZES.values())
    grid = SimpleNamespace(
        get_node_ids=lambda: [0, 1],
        send_and_receive=lambda messages, timeout: [
            reply(each, sizes[each.metadata.dst_node_id])
            for each in messages
            if each.metadata.message_type == "train"
        ],
    )
    result = run(handover).strategy.start(grid, arrays(0), num_rounds=1).arrays
    simulated = ServerNoise(NOISE).release(torch.zeros(10 * WEIGHTS), 40 / 64)
    assert_clipped_and_noised(result, float(simulated.std()), handover)


def test_the_epsilon_allows_for_participants_that_flower_may_draw_and_cia_did_not():
    def epsilon(sizes):
        outline = Outline(TrainingOptions(), sizes, [("a", "b")], by_batch=False)
        return ServerNoise(NoiseOptions(noise=5)).handover(outline).epsilon

    assert epsilon({"a": 50, "b": 50, "c": 1}) > 1.9 * epsilon({"a": 50, "b": 50, "c": 50})


def test_a_plan_hands_over_each_defence_that_can_say_how(data):
    defences = {"dropout": {}, "dp-sgd": {"epsilon": 2}, "server-noise": {"noise": 0}}
    profile = load_profile("digits", QUICK | {"data.source": str(data), "defence": defences})
    plan = Plan.draw(profile, load_dataset(profile, Classification()))
    private, clipped = plan.handovers
    assert (private.stack, clipped.stack, clipped.epsilon) == ("Opacus", "Flower", None)
    assert private.epsilon == plan.defences.uses[1].guarantee.epsilon
    assert [each.records for each in private.clients] == [*map(len, plan.holdings.values())]
