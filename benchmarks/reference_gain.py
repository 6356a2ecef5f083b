"""How much do reference models add to an attack on the plain loss?

python -m benchmarks.reference_gain

For each kind of model it gives the AUC of the loss, and the TPR at 1% FPR once the mean margin of
four references is taken off. `checks/references.py` must allow for at least that much.
"""

import warnings

import numpy as np
from scipy.special import logit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

from tests.handover.sources import blobs

SIZE, REFERENCES = 2000, 4
MODELS = {
    "linear": LogisticRegression(),
    "linear, penalised": LogisticRegression(C=0.001),
    "boosting": HistGradientBoostingClassifier(max_iter=8, max_depth=2),
    "forest": RandomForestClassifier(30, min_samples_leaf=60),
    "neighbours": KNeighborsClassifier(40),
    "network, brief": MLPClassifier((64,), max_iter=10),
    "network": MLPClassifier((64,), max_iter=60),
}


def data_sets(rows):
    rng, (inputs, labels) = np.random.default_rng(1), blobs(rows, seed=500)
    yield "ten classes", inputs, labels
    yield "two classes", inputs, labels % 2
    inputs, labels = blobs(rows, seed=501, spread=0.7)
    yield "easy, 5% mislabelled", inputs, np.where(rng.random(rows) < 0.05, labels[::-1], labels)


def margins(model, inputs, labels, trained, seed):
    model = clone(model).set_params(**dict.fromkeys({"random_state"} & {*model.get_params()}, seed))
    chances = model.fit(inputs[trained], labels[trained]).predict_proba(inputs[: 2 * SIZE])
    return logit(
        chances[np.arange(2 * SIZE), labels[: 2 * SIZE]].astype(float).clip(1e-9, 1 - 1e-9)
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = np.arange((2 + REFERENCES) * SIZE).reshape(-1, SIZE)
    for name, inputs, labels in data_sets(parts.size):
        for kind, model in MODELS.items():
            trained = enumerate([parts[0], *parts[2:]])
            own, *others = (margins(model, inputs, labels, rows, seed) for seed, rows in trained)
            members, outsiders = np.split(own - np.mean(others, axis=0), 2)
            area = roc_auc_score(np.arange(2 * SIZE) < SIZE, own)
            found = (members > np.quantile(outsiders, 0.99)).mean()
            gain = (found - 0.01) / (area - 0.5)
            print(f"{name}, {kind}: AUC {area:.3f}, TPR {found:.1%}, gain {gain:.2f}", flush=True)
