"""The best guess at a column from the other columns, without the model under attack."""

from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cia_cli.base.arrays import Floats, Ints

_FOLDS, _TREES, _FEWEST = 3, 50, 12
_UNSEEN = 1e-3


def log_chances(known: Floats, values: Ints, unknown: Floats, count: int, seed: int) -> Floats:
    """Unknown rows x `count` values, by the model that predicts held-out known rows best."""

    def predicted(model: Any, rows: Ints, wanted: Floats) -> Floats:
        model = model if len(np.unique(values[rows])) > 1 else DummyClassifier()
        chances = np.full((len(wanted), count), _UNSEEN)
        model.fit(known[rows], values[rows])
        chances[:, model.classes_] += model.predict_proba(wanted)
        return np.asarray(np.log(chances / chances.sum(axis=1, keepdims=True)))

    def likelihood(model: Any) -> float:
        folds = KFold(_FOLDS).split(known)
        each = (predicted(model, a, known[b])[np.arange(len(b)), values[b]] for a, b in folds)
        return float(sum(map(np.sum, each)))

    models = (
        DummyClassifier(),
        *(
            make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=500))
            for c in (0.01, 1)
        ),
        RandomForestClassifier(_TREES, min_samples_leaf=3, random_state=seed),
    )
    best = max(models, key=likelihood) if len(known) >= _FEWEST else models[0]
    return predicted(best, np.arange(len(known)), unknown)
