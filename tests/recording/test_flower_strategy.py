"""Flower's `Strategy` API and the LoRA example, on Flower's own `Server` in this process."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as strategies
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from peft import get_peft_model_state_dict
from torch.testing import assert_close

from cia_cli import Recorder, audit
from cia_cli.flower import RecordedStrategy, RecordedWorkflow
from cia_cli.recording.flower_strategy import note_accuracy
from cia_cli.runs.reader import Run
from tests.handover import parts
from tests.recording.flower_servers import first_of, securely
from tests.recording.sites import Sites

EXAMPLE = Path(__file__).parents[2] / "examples/flower_lora"
OK = Status(Code.OK, "")


class Proxy:
    def __init__(self, cid, client):
        self.cid, self.client = cid, client

    def fit(self, instructions, timeout, group_id):
        return self.client.fit(instructions)

    def evaluate(self, instructions, timeout, group_id):
        return EvaluateRes(OK, 1.0, 10, {})


def served(strategy, clients, rounds=2):
    np.random.seed(0)
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(1)
    for place, client in enumerate(clients):
        server.client_manager().register(Proxy(f"node-{place}", client))
    server.fit(rounds, None)
    return parameters_to_ndarrays(server.parameters)


def stepping(step):
    def fit(instructions):
        arrays = [each + step for each in parameters_to_ndarrays(instructions.parameters)]
        return FitRes(OK, ndarrays_to_parameters(arrays), 10 * step, {})

    return SimpleNamespace(fit=fit)


def made(kind=strategies.FedAvg, **options):
    first = ndarrays_to_parameters([np.zeros((3, 2), "f"), np.ones(3, "f")])
    return kind(initial_parameters=first, **options)


def clipping(inner):
    return strategies.DifferentialPrivacyServerSideFixedClipping(inner, 0.01, 0.5, 2)


@pytest.mark.parametrize("make", [made, lambda: made(strategies.FedAdam), lambda: clipping(made())])
def test_it_records_what_was_sent_and_released_and_changes_nothing(make):
    clients = [stepping(1), stepping(3)]
    expected, strategy = served(make(), clients), RecordedStrategy(make(), "run")
    assert isinstance(strategy, strategies.Strategy)
    assert_close(served(strategy, clients), expected, rtol=0, atol=0)
    run = Run.open(Path("run"))
    assert (run.manifest.rounds, run.manifest.recording.problems) == (2, ())
    last = run.rounds()[-1]
    assert_close([last.result()[place].numpy() for place in "01"], expected, rtol=0, atol=0)
    assert [(u.client, u.count) for u in last.updates] == [("node-0", 10), ("node-1", 30)]
    assert_close(last.updates[1].load()["0"], last.start()["0"] + 3)
    assert (last.updates[0].stage == "before_defence") == ("Clip" in run.manifest.recording.source)


def test_a_wrapper_inside_the_noise_says_so():
    served(clipping(RecordedStrategy(made(), "run")), [stepping(1), stepping(3)])
    assert "not the outermost" in Run.open(Path("run")).manifest.recording.problems[0]


def test_a_round_that_breaks_off_keeps_its_updates_and_the_model_before():
    shares = iter([{}])
    strategy = RecordedStrategy(made(fit_metrics_aggregation_fn=lambda _: next(shares)), "run")
    with pytest.raises(StopIteration):
        served(strategy, [stepping(1), stepping(3)])
    run = Run.open(Path("run"))
    assert (run.manifest.rounds, run.has_all_updates) == (2, True)
    assert [round.discarded for round in run.rounds()] == [False, True]


def test_a_server_that_never_aggregates_leaves_the_recording_open():
    served(strategy := RecordedStrategy(made(), "run"), [stepping(1), stepping(3)], 1)
    (clients := SimpleClientManager()).clients = {n: Proxy(n, None) for n in "ab"}
    final = [each.numpy() for each in Run.open(Path("run")).rounds()[-1].result().values()]
    strategy.configure_fit(2, ndarrays_to_parameters(final), clients)
    assert Run.open(Path("run")).manifest.rounds is None


def test_under_secagg_plus_the_mean_is_recorded_before_its_noise_and_no_update():
    sites = Sites(((0, 2),))
    inner = strategies.FedAvg(
        fraction_evaluate=0, min_available_clients=3, initial_parameters=first_of(sites)
    )
    noisy = strategies.DifferentialPrivacyClientSideFixedClipping(inner, 0.01, 3, 3)
    with RecordedWorkflow(SecAggPlusWorkflow(3, 2), "run") as workflow:
        securely(workflow, noisy, sites)
    first, second, _ = rounds = Run.open(Path("run")).rounds()
    assert ([round.updates for round in rounds], second.discarded) == ([()] * 3, True)
    for round, replies in ((first, sites.replies[:3]), (second, sites.replies[3:5])):
        mean = torch.stack([made["0.weight"] for _, _, made in replies]).mean(dim=0)
        assert_close(round.mean()["0"].float(), mean, rtol=0, atol=2e-4)
        assert not round.result()["0"].float().allclose(mean, atol=2e-3)
    audit = sites.loop.audit("run", {"aggregate.auc": 1}, only="loss,trajectory-aggregate")
    assert [each.verdict for each in audit.adversaries[1:]] == ["not tested", "leak", "not tested"]
    assert audit.gate[0].outcome == "within"


@pytest.mark.parametrize(("central", "recorded"), [({"accuracy": 0.7}, 0.7), ({}, 0.4)])
def test_the_servers_own_accuracy_goes_before_the_clients(central, recorded):
    strategy = made(
        evaluate_fn=lambda *_: (1.0, central),
        evaluate_metrics_aggregation_fn=lambda _: {"accuracy": 0.4},
    )
    served(RecordedStrategy(strategy, "run"), [stepping(1), stepping(3)])
    assert Run.open(Path("run")).markers[-1].accuracy == recorded


@pytest.mark.parametrize(
    ("metrics", "recorded"),
    [
        ({"top5_acc": 0.9}, None),
        ({"balanced_accuracy": 0.9}, None),
        ({"train_acc": 0.9, "acc@5": 0.9, "accuracy_top_5": 0.9, "per_class_acc": 0.9}, None),
        ({"val_acc": 0.5, "test_acc": 0.6}, None),
        ({"top5_acc": 0.9, "top1_acc": 0.6, "loss": 0.1}, 0.6),
        ({"balanced_accuracy": 0.9, "eval/Accuracy": np.float32(50)}, 0.5),
        ({"centralized_accuracy": 0.25}, 0.25),
    ],
)
def test_only_the_plain_accuracy_is_taken(metrics, recorded):
    with Recorder("run") as recorder:
        recorder.start_round([np.zeros(1)])
        recorder.end_round([np.ones(1)])
        note_accuracy(recorder, metrics)
    assert Run.open(Path("run")).markers[0].accuracy == recorded


def test_the_lora_example_is_recorded_and_audited(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from lora_app import client_app, server_app

    config = {"out": str(Path.cwd()), "rounds": 2}
    strategy = server_app.server_fn(SimpleNamespace(run_config=config)).strategy
    nodes = [SimpleNamespace(node_config={"partition-id": place}) for place in range(3)]
    served(strategy, map(client_app.client_fn, nodes))
    found = audit(
        "run",
        model="lora_app.task:model",
        members="lora_app.task:training_data",
        non_members="lora_app.task:test_data",
        settings={"data.client_column": "client", "training.optimiser": "adam"},
        only="trajectory",
    )
    assert found.adversaries[3].strongest.auc.low > 0.55
    assert (found.problems, found.unmet("server", "view")) == ([], [])
    assert "No accuracy was recorded" not in str(found.warnings)


def test_an_adapter_is_recorded_through_the_message_api(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def answer(message):
        local = parts.moved(parts.fixed_adapted(), message.metadata.dst_node_id)
        content = {"arrays": ArrayRecord(get_peft_model_state_dict(local))}
        return Message(
            RecordDict(content | {"m": MetricRecord({"num-examples": 0.5})}), reply_to=message
        )

    grid = SimpleNamespace(
        get_node_ids=lambda: [7, 8],
        send_and_receive=lambda messages, timeout: map(answer, messages),
    )
    first = ArrayRecord(get_peft_model_state_dict(parts.fixed_adapted()))
    RecordedStrategy(FedAvg(fraction_evaluate=0), "run").start(grid, first, 1)
    (round,) = parts.opened(parts.fixed_adapted).rounds
    assert [(update.client, update.count) for update in round.updates] == [("7", 0.5), ("8", 0.5)]
    expected = parts.whole(parts.moved(parts.fixed_adapted(), 8))
    assert_close(round.updates[1].load(), expected, rtol=0, atol=0)
    assert not torch.equal(
        *(
            model["base_model.model.body.0.lora_B.default.weight"]
            for model in (round.start(), expected)
        )
    )
