"""The federation in Apple's pfl, in one process with all threads."""

import time
from functools import partial

import baselines
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

work = baselines.given_work()
count, network = int(work["clients"]), baselines.cnn(work)
clients = [baselines.part(work, f"client {n}") for n in range(count)]
measured, accuracies = [baselines.part(work, name) for name in ("members", "test")], []
network.loss = lambda inputs, labels: torch.nn.functional.cross_entropy(network(inputs), labels)
# pfl evaluates each client in the first round. That is not part of the work, so it costs nothing.
network.metrics = lambda inputs, labels: {}


class Measure(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        accuracies.append(baselines.accuracy(network, *measured))
        return False, Metrics()


local, central = partial(torch.optim.SGD, momentum=baselines.MOMENTUM), network.parameters()
model = PyTorchModel(network, local, torch.optim.SGD(central, lr=1))
sampler = get_user_sampler("minimize_reuse", list(range(count)))
data = FederatedDataset(lambda user: Dataset(clients[user]), sampler)
began = time.perf_counter()
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=int(work["rounds"]),
        evaluation_frequency=10**6,
        train_cohort_size=count,
        val_cohort_size=0,
    ),
    SimulatedBackend(data, data, [WeightByDatapoints()]),
    model,
    NNTrainHyperParams(
        local_num_epochs=baselines.LOCAL_EPOCHS,
        local_learning_rate=baselines.LEARNING_RATE,
        local_batch_size=baselines.BATCH_SIZE,
    ),
    NNEvalHyperParams(local_batch_size=None),
    [Measure()],
    send_metrics_to_platform=False,
)
baselines.report(began, accuracies[-1])
