"""The federation in Flower's simulation: one one-thread Ray actor for each core.

A round with no epochs comes first and is not timed, so Ray's start does not count against it.
"""

import os
import sys
import time

import baselines
import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

PATH = sys.argv[1]
client, server = ClientApp(), ServerApp()


def model_of(arrays):
    model = baselines.cnn()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message, context):
    torch.set_num_threads(1)
    inputs, labels = baselines.part(np.load(PATH), f"client {context.node_config['partition-id']}")
    model = model_of(message.content["arrays"])
    baselines.train(model, inputs, labels, message.content["config"]["epochs"])
    content = {"arrays": ArrayRecord(model.state_dict())}
    content["metrics"] = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    work = baselines.given_work()
    measured, accuracies = [baselines.part(work, name) for name in ("members", "test")], []

    def evaluate(number, arrays):
        if number:
            accuracies.append(baselines.accuracy(model_of(arrays), *measured))

    def run(rounds, epochs, **others):
        count = int(work["clients"])
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)
        arrays = ArrayRecord(baselines.cnn(work).state_dict())
        strategy.start(
            grid, arrays, rounds, train_config=ConfigRecord({"epochs": epochs}), **others
        )

    run(1, 0)
    began = time.perf_counter()
    run(int(work["rounds"]), baselines.LOCAL_EPOCHS, evaluate_fn=evaluate)
    baselines.report(began, accuracies[-1])


if __name__ == "__main__":
    ray = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray}
    run_simulation(server, client, int(np.load(PATH)["clients"]), backend_config=backend)
