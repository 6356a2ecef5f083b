"""Runs Flower's own strategies, server and workflows in this process, with stand-in sites."""

import copy
import random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
from flwr.server import LegacyContext, Server, ServerConfig, SimpleClientManager
from flwr.server.workflow import DefaultWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.supercore.task_identity import TaskIdentity

# What the sites' own clipping would add to a reply.
_METRICS = {"train_loss": 1.0, "norm_bit": 1, "dpfedavg_norm_bit": 1}


def in_a_server_app():
    random.seed(0)
    np.random.seed(0)
    return patch.multiple(TaskIdentity, _run_id=1, _node_id=1, _task_id=1)


def as_record(arrays):
    return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})


class Grid:
    def __init__(self, sites):
        self.sites = sites

    def get_node_ids(self):
        return [10 + place for place in range(self.sites.count)]

    def send_and_receive(self, messages, timeout=None):
        return [self.answer(message) for message in messages]

    def answer(self, message):
        place, got = message.metadata.dst_node_id - 10, message.content["arrays"]
        made = self.sites.train(place, {name: each.numpy() for name, each in got.items()})
        if made is None:
            return Message(Error(1, "out of memory"), reply_to=message)
        content = {"arrays": as_record(made), "m": MetricRecord({"num-examples": 100} | _METRICS)}
        content["name"] = ConfigRecord({"client-name": self.sites.names[place]})
        return Message(RecordDict(content), reply_to=message)


def started(strategy, sites, rounds=3, **more):
    """The final arrays of a strategy of the Message API."""
    with in_a_server_app():
        result = strategy.start(Grid(sites), as_record(sites.first), rounds, **more)
    return result.arrays.to_numpy_ndarrays()


class Client(NumPyClient):
    def __init__(self, sites, place):
        self.sites, self.place = sites, place

    def fit(self, parameters, config):
        if (made := self.sites.train(self.place, parameters)) is None:
            raise MemoryError
        return list(made.values()), 100, _METRICS | {"client-name": self.sites.names[self.place]}


def first_of(sites):
    return ndarrays_to_parameters(list(sites.first.values()))


def served(strategy, sites, rounds=3):
    """The final arrays of a strategy of the `Strategy` API."""
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(1)
    for place in range(sites.count):
        fit = Client(sites, place).to_client().fit
        proxy = SimpleNamespace(cid=str(place), fit=lambda given, fit=fit, **_: fit(given))
        server.client_manager().register(proxy)
    with in_a_server_app():
        server.fit(rounds, None)
    return parameters_to_ndarrays(server.parameters)


def securely(workflow, strategy, sites, rounds=3):
    """The same with a `workflow` for secure aggregation."""
    app = ClientApp(lambda c: Client(sites, c.node_id - 10).to_client(), mods=[secaggplus_mod])
    nodes = {node: Context(1, node, {}, RecordDict(), {}) for node in Grid(sites).get_node_ids()}

    def answer(message):
        try:
            return app(copy.deepcopy(message), nodes[message.metadata.dst_node_id])
        except MemoryError:
            return Message(Error(1, "out of memory"), reply_to=message)

    grid = SimpleNamespace(
        run=SimpleNamespace(run_id=1),
        get_node_ids=lambda: list(nodes),
        send_and_receive=lambda messages, timeout=None: list(map(answer, messages)),
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(rounds), strategy)
    with in_a_server_app():
        DefaultWorkflow(fit_workflow=workflow)(grid, context)
    final = arrayrecord_to_parameters(context.state.array_records[MAIN_PARAMS_RECORD], True)
    return parameters_to_ndarrays(final)
