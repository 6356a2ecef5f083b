"""NVFlare's messages and contexts, with the events in the order in which its server fires them."""

import json
from pathlib import Path

import numpy as np
import pytest

from cia_cli.runs.reader import Run

pytest.importorskip("nvflare")

from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import make_reply
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType

from cia_cli.nvflare import RecordingFilter


def message(kind, value, number, **meta):
    shareable = DXO(kind, {"w": np.full(3, value, "f")}, meta).to_shareable()
    shareable.add_cookie(AppConstants.CONTRIBUTION_ROUND, number)
    return shareable


class Server:
    def __init__(self):
        self.filter = RecordingFilter("run")

    def fire(self, event, key="none", value=None, site=None):
        context, peer = FLContext(), FLContext()
        context.set_prop(key, value, private=True, sticky=False)
        peer.set_prop(ReservedKey.IDENTITY_NAME, site, private=False, sticky=False)
        context.set_peer_context(peer)
        self.filter.handle_event(event, context)

    def send(self, value, number):
        task = message(DataKind.WEIGHTS, value, number)
        self.fire(AppEventType.BEFORE_TRAIN_TASK, AppConstants.TRAIN_SHAREABLE, task)

    def receive(self, site, reply, filtered=None):
        self.fire(EventType.BEFORE_TASK_RESULT_FILTER, FLContextKey.TASK_RESULT, reply, site)
        self.fire(
            EventType.AFTER_TASK_RESULT_FILTER, FLContextKey.TASK_RESULT, filtered or reply, site
        )
        # The server adds it up in place.
        for array in reply.get("DXO", {}).get("data", {}).values():
            array *= 100

    def aggregate(self, value):
        model = make_model_learnable({"w": np.full(3, value, "f")}, {})
        self.fire(AppEventType.AFTER_SHAREABLE_TO_LEARNABLE, AppConstants.GLOBAL_MODEL, model)

    def end(self):
        self.fire(EventType.END_RUN)
        return Run.open(Path("run"))


def contents(round):
    updates = [(u.client, u.count, u.kind, u.load()["w"][0]) for u in round.updates]
    return round.start()["w"][0], updates, round.result()["w"][0]


def test_it_records_what_the_sites_sent_and_no_validation():
    server, steps = Server(), {MetaKey.NUM_STEPS_CURRENT_ROUND: 30}
    server.send(1, 0)
    server.receive("a", message(DataKind.WEIGHTS, 2, 0, **steps), message(DataKind.WEIGHTS, 9, 0))
    server.send(1, 0)
    server.receive("failed", make_reply(ReturnCode.EXECUTION_EXCEPTION))
    server.aggregate(2)
    server.send(2, 1)
    quantised = message(DataKind.WEIGHT_DIFF, 77, 1, **{MetaKey.PROCESSED_ALGORITHM: "blockwise8"})
    server.receive("b", quantised, message(DataKind.WEIGHT_DIFF, 3, 1))
    server.receive("a", message(DataKind.WEIGHT_DIFF, 4, 1))
    server.aggregate(5)
    server.send(5, 2)
    server.receive("a", message(DataKind.METRICS, 0.5, 2))
    run = server.end()
    assert list(map(contents, run.rounds())) == [
        (1, [("a", 30, "weights", 2)], 2),
        (2, [("a", 1, "difference", 4), ("b", 1, "difference", 3)], 5),
    ]
    assert (run.manifest.rounds, run.manifest.recording.problems) == (2, ())


def test_a_reply_that_is_late_is_not_put_in_the_wrong_round():
    server = Server()
    server.send(1, 1)
    server.receive("late", message(DataKind.WEIGHTS, 7, 0))
    server.receive("a", message(DataKind.WEIGHTS, 2, 1))
    server.aggregate(2)
    run = server.end()
    assert run.rounds()[0].participants == ("a",)
    assert "after its round had ended" in run.manifest.recording.problems[0]


def test_the_job_names_the_recorder_and_holds_none_of_its_code():
    job = FedJob("job")
    job.to_server(FedAvg())
    job.to_server(RecordingFilter("run", budget_gb=2), filter_type=FilterType.TASK_RESULT)
    job.export_job("exported")
    (config,) = Path("exported").rglob("config_fed_server.json")
    (component,) = json.loads(config.read_text())["components"]
    assert component["args"] == {"out": str(Path("run").absolute()), "budget_gb": 2}
    assert not list(Path("exported").rglob("*.py"))
    assert not Path("run").exists()
