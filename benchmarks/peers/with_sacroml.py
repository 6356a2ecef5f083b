"""SACRO-ML's membership attacks, at their defaults, on a model that is fitted here again."""

import json
import logging
import sys
import time
import warnings
from pkgutil import resolve_name

import numpy as np
from sacroml.attacks.likelihood_attack import LIRAAttack
from sacroml.attacks.qmia_attack import QMIAAttack
from sacroml.attacks.target import Target
from sacroml.attacks.worst_case_attack import WorstCaseAttack

logging.disable()
warnings.simplefilter("ignore")
work = np.load(sys.argv[1])
model = resolve_name(str(work["model"]))(**json.loads(str(work["parameters"])))
model.fit(work["X_train"], work["y_train"])
assert np.allclose(model.predict_proba(work["X_test"]), work["expected"]), "not the same model"
target = Target(model, **{name: work[name] for name in ("X_train", "y_train", "X_test", "y_test")})
shadows = {"n_shadow_models": int(work["shadows"])}
# The second reads the shadow models that the first has stored.
attacks = {
    "LiRA": LIRAAttack(write_report=False, **shadows),
    "LiRA, online": LIRAAttack(write_report=False, mode="online-carlini", **shadows),
    "QMIA": QMIAAttack(write_report=False),
    "worst case": WorstCaseAttack(write_report=False),
}
results = {}
for name, attack in attacks.items():
    began = time.process_time()
    tries = attack.attack(target)["attack_experiment_logger"]["attack_instance_logger"].values()
    # Its own table has rates of 0.5% and less, so 1% is read off its curves.
    figures = [(each["AUC"], np.interp(0.01, each["fpr"], each["tpr"])) for each in tries]
    results[name] = [*np.mean(figures, axis=0), time.process_time() - began]
print(json.dumps(results))
