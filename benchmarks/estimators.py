"""`cia` and SACRO-ML on the same fitted scikit-learn models.

python -m benchmarks.estimators [--peers DIR] [--shadows N]

Half of the digits train each model, and the other half are the non-members. An audit sets its
threshold on records that it does not evaluate. SACRO-ML reads its figures off the ROC curve of all
the records, so one row scores `lira` in that way too.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import auc, roc_curve
from sklearn.model_selection import train_test_split

from benchmarks.peers import run_peer
from benchmarks.tables import decimal, percent, print_table
from cia_cli import audit
from cia_cli.base.progress import silent
from cia_cli.kinds.base import scores_of
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case

MODELS = {
    "Random forest": ("sklearn.ensemble:RandomForestClassifier", {}),
    "Gradient boosting": ("sklearn.ensemble:HistGradientBoostingClassifier", {"max_iter": 15}),
    "Logistic regression": ("sklearn.linear_model:LogisticRegression", {}),
}


def by_cia(model, members, non_members):
    with tempfile.TemporaryDirectory() as run:
        began = time.process_time()
        result = audit(estimator=model, members=members, non_members=non_members, out=run)
        seconds, best = time.process_time() - began, result.widest.strongest
        figures = decimal(dict(best.auc)), percent(dict(best.rates[0].tpr)), f"{seconds:.1f}"
        yield f"`cia`, whole audit ({best.method})", *figures
        case = open_case(run, None, None, silent)
        rows = np.arange(len(case.truth.member))
        scores = scores_of(case, installed().find(MembershipAttack, "lira"), rows)
    fpr, tpr, _ = roc_curve(case.truth.member, scores)
    yield (
        "`cia`, lira on all records",
        f"{auc(fpr, tpr):.3f}",
        f"{100 * np.interp(0.01, fpr, tpr):.1f}",
        "",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path("runs/peers"), help="their environments")
    parser.add_argument("--shadows", type=int, default=100, help="SACRO-ML's shadow models")
    options = parser.parse_args()
    inputs, labels = load_digits(return_X_y=True)
    parts = train_test_split(inputs / 16, labels, test_size=0.5, random_state=1)
    work = dict(zip(("X_train", "X_test", "y_train", "y_test"), parts, strict=True))
    for name, (kind, parameters) in MODELS.items():
        parameters = parameters | {"random_state": 1}
        model = resolve_name(kind)(**parameters).fit(*parts[::2])
        rows = list(by_cia(model, parts[::2], parts[1::2]))
        work |= {"model": kind, "parameters": json.dumps(parameters), "shadows": options.shadows}
        work["expected"] = model.predict_proba(work["X_test"])
        for attack, (area, tpr, seconds) in run_peer("sacroml", work, options.peers).items():
            rows.append(
                [f"SACRO-ML, {attack}", f"{area:.3f}", f"{100 * tpr:.1f}", f"{seconds:.1f}"]
            )
        print_table([name, "AUC", "TPR at 1% FPR, %", "Processor seconds"], rows)
