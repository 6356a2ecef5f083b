"""The shadow-model attack in the Adversarial Robustness Toolbox, with its default attack model."""

import time

import baselines
import numpy as np
import torch
from art.attacks.inference.membership_inference import MembershipInferenceBlackBox, ShadowModels
from art.estimators.classification import PyTorchClassifier
from sklearn.metrics import roc_auc_score

work = baselines.given_work()


class Classifier(PyTorchClassifier):
    def fit(self, x, y, **others):
        """ART's shadows take no recipe, and would train for 10 epochs."""
        return super().fit(x, y, batch_size=baselines.BATCH_SIZE, nb_epochs=int(work["epochs"]))


def arrays(name):
    inputs, labels = baselines.part(work, name)
    return inputs.numpy(), np.eye(10, dtype=np.float32)[labels]


network = baselines.cnn(work)
optimiser = torch.optim.SGD(network.parameters(), baselines.LEARNING_RATE, baselines.MOMENTUM)
target = Classifier(
    network, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, optimiser, device_type="cpu"
)
pool, candidates = arrays("pool"), arrays("candidates")
began = time.perf_counter()
shadows = ShadowModels(target, int(work["shadows"]), random_state=0)
inside, outside = shadows.generate_shadow_dataset(*pool, work["size"] / len(pool[0]))
# As many non-members as members, which is what `cia` fits on.
outside = [
    each[np.random.default_rng(0).permutation(len(each))[: len(inside[0])]] for each in outside
]
attack = MembershipInferenceBlackBox(target)
attack.fit(inside[0], inside[1], outside[0], outside[1], inside[2], outside[2])
scores = attack.infer(*candidates, probabilities=True)
baselines.report(began, roc_auc_score(work["member"], scores[:, -1]))
