"""Flower's own strategies, with a grid that answers in this process."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as strategies
from flwr.supercore.task_identity import TaskIdentity

from cia_cli import audit
from cia_cli.flower import RecordedStrategy, RecordedWorkflow
from cia_cli.runs.reader import Run
from tests.recording.loop import MEMBERS, SITES, accuracy, local_model, write
from tests.user_models import reference, wide


@pytest.fixture(autouse=True)
def _as_in_a_server_app(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def model_of(arrays):
    model = wide()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


class Grid:
    """Nodes register anew in each round. One fails in round 2, and one stays away in round 3."""

    def __init__(self, reliable=False):
        self.round, self.reliable, self.sent = 0, reliable, {}

    def get_node_ids(self):
        return [10 * (self.round + 1) + place for place in range(3)]

    def send_and_receive(self, messages, timeout=None):
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        self.round += bool(messages)
        for message, site in zip(messages, SITES, strict=False):
            if not self.reliable and (self.round, site) == (2, "north"):
                yield Message(Error(1, "out of memory"), reply_to=message)
            elif self.reliable or (self.round, site) != (3, "south"):
                state = local_model(model_of(message.content["arrays"]), site).state_dict()
                self.sent[self.round, site] = state
                content = {"arrays": ArrayRecord(state), "m": MetricRecord({"num-examples": 100})}
                content["name"] = ConfigRecord({"client-name": site})
                yield Message(RecordDict(content), reply_to=message)


def trained(strategy, grid):
    torch.manual_seed(0)
    np.random.seed(0)

    def evaluate(number, arrays):
        return MetricRecord({"accuracy": accuracy(model_of(arrays)), "loss": 1.0})

    result = strategy.start(grid, ArrayRecord(wide().state_dict()), 3, evaluate_fn=evaluate)
    return result.arrays.to_torch_state_dict()


def clipping(inner):
    return strategies.DifferentialPrivacyServerSideFixedClipping(inner, 0.001, 0.5, 3)


class OwnStart(strategies.FedAvg):
    def start(self, grid, initial_arrays, num_rounds, **others):
        self.started = True
        return super().start(grid, initial_arrays, num_rounds, **others)


@pytest.mark.parametrize(
    "make",
    [
        strategies.FedAvg,
        OwnStart,
        lambda **options: strategies.FedAdam(eta=0.05, **options),
        lambda **options: clipping(strategies.FedAvg(**options)),
    ],
)
def test_recording_holds_what_was_sent_and_released_and_changes_nothing(make):
    expected = trained(make(fraction_evaluate=0), Grid())
    strategy, grid = RecordedStrategy(make(fraction_evaluate=0), "run"), Grid()
    torch.testing.assert_close(trained(strategy, grid), expected, rtol=0, atol=0)
    run = Run.open(Path("run"))
    rounds = run.rounds()
    assert [round.participants for round in rounds] == [
        *(("=west", "north", "south"), ("=west", "south"), ("=west", "north"))
    ]
    torch.testing.assert_close(rounds[-1].result(), expected, rtol=0, atol=0)
    for round in rounds:
        for update in round.updates:
            torch.testing.assert_close(update.load(), grid.sent[round.number, update.client])
    clips = "DifferentialPrivacy" in run.manifest.recording.source
    assert (rounds[0].updates[0].stage == "before_defence") == clips
    assert run.markers[-1].accuracy == pytest.approx(accuracy(model_of(ArrayRecord(expected))))
    assert (run.manifest.rounds, run.manifest.recording.problems) == (3, ())
    assert "configure_train" not in vars(strategy.strategy)
    assert getattr(strategy, "started", False) == (make is OwnStart)


def audited(run):
    sets = {
        "members": write("m.csv", range(MEMBERS)),
        "non_members": write("n.csv", range(MEMBERS, 1200)),
    }
    only, settings = "loss,trajectory,trajectory-aggregate", {"data.client_column": "site"}
    return audit(run, model=reference("wide"), **sets, settings=settings, only=only)


def test_run_with_a_server_optimiser_is_audited():
    trained(RecordedStrategy(strategies.FedAdam(eta=0.05, fraction_evaluate=0), "run"), Grid())
    assert audited("run").adversaries[3].source.accuracy.low > 0.7


def test_wrapper_inside_the_clipping_says_so():
    inner = RecordedStrategy(strategies.FedAvg(fraction_evaluate=0), "run")
    trained(clipping(inner), Grid(reliable=True))
    inner.recorder.close()
    assert "not the outermost" in Run.open(Path("run")).manifest.recording.problems[0]


def test_recorder_that_fails_stops_nothing():
    Path("file").touch()
    strategy = RecordedStrategy(strategies.FedAvg(fraction_evaluate=0), "file/run")
    expected = trained(strategies.FedAvg(fraction_evaluate=0), Grid())
    torch.testing.assert_close(trained(strategy, Grid()), expected, rtol=0, atol=0)


class Client(NumPyClient):
    def __init__(self, site):
        self.site = site

    def fit(self, parameters, config):
        model = wide()
        model.load_state_dict(
            dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True))
        )
        return (
            [each.numpy() for each in local_model(model, self.site).state_dict().values()],
            100,
            {},
        )


def test_under_secagg_plus_only_the_aggregate_is_recorded():
    app = ClientApp(
        lambda context: Client(SITES[context.node_id - 2]).to_client(), mods=[secaggplus_mod]
    )
    nodes = {node: Context(1, node, {}, RecordDict(), {}) for node in (2, 3, 4)}
    grid = SimpleNamespace(
        run=SimpleNamespace(run_id=1),
        get_node_ids=lambda: list(nodes),
        send_and_receive=lambda messages, timeout=None: [
            app(copy.deepcopy(message), nodes[message.metadata.dst_node_id]) for message in messages
        ],
    )
    first = ndarrays_to_parameters([each.numpy() for each in wide().state_dict().values()])
    strategy = legacy.FedAvg(fraction_evaluate=0, min_available_clients=3, initial_parameters=first)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(4), strategy)
    with RecordedWorkflow(SecAggPlusWorkflow(3, 2), "run") as workflow:
        DefaultWorkflow(fit_workflow=workflow)(grid, context)
    assert [round.updates for round in Run.open(Path("run")).rounds()] == [()] * 4
    verdicts = [adversary.verdict for adversary in audited("run").adversaries]
    assert verdicts == ["leak", "not tested", "leak", "not tested"]
