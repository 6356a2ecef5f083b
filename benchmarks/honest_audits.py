"""Does a correct audit of a model that leaks little pass, with the flags that it first asks for?

python -m benchmarks.honest_audits [SOURCE ...]

Ten audits of each source, against a TPR of 10%. Where the first attempt is not judged, the user
gives the evidence that each open premise asks for, and otherwise the --vouch that it names.
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import Ridge

import cia_cli
from tests.handover import recordings as made
from tests.handover import sources

MEMBERS, ROWS, REFERENCE = 3000, 6000, "(with a reference model)"


def people(inputs, labels, rng):
    """Three like rows for each person."""
    person = np.arange(len(labels)) // 3
    own = rng.normal(size=inputs.shape).astype(np.float32)
    return 0.7 * inputs[person] + 0.7 * own, labels[person], person


def simulated(case, inputs, labels, rng):
    settings, columns = {"federation.clients": 3, "federation.rounds": 3}, {}
    settings |= {"split.members": MEMBERS, "split.test": 2000, "training.local_epochs": 1}
    if case % 5 == 1:
        inputs, labels, columns["patient_id"] = people(inputs, labels, rng)
    if case % 5 == 2:
        columns["site"] = rng.choice(["east", "west", "north"], ROWS)
        settings |= {"data.client_column": "site", "federation.partition": "column"}
        del settings["federation.clients"]
    if case < 5:
        settings["model.name"], adversary = f"{made.__file__}:linear", "model"
    else:
        settings |= {"defence.dp-sgd.epsilon": 2, "training.learning_rate": 0.01}
        settings["model.name"] = f"{made.__file__}:narrow"
        adversary = ("server", "aggregate", "participant")[case % 3]
    source = sources.table(**sources.by_class(inputs, "x"), label=labels, **columns)
    return {"settings": settings | {"data.source": source}}, adversary, None


def recorded(case, inputs, labels, rng):
    factory, settings = (made.linear, made.narrow)[case % 2], {"data.client_column": "client"}
    loop = made.Loop(factory, (inputs, labels), np.arange(MEMBERS) % 3, epochs=1, rounds=2)
    loop.optimiser = lambda parameters: torch.optim.SGD(parameters, 0.1)
    if case >= 6:
        loop.sent = made.changing(lambda change: change + 0.05 * torch.randn_like(change))
        settings["defence.client-noise"] = {}
    rounds, model = loop.play(case), factory()
    model.load_state_dict(rounds[-1][2])
    given = sources.records(factory, inputs, labels, MEMBERS, client=made.NAMES[loop.owners])
    adversary = ("server", "aggregate", "model", "participant")[case % 4]
    return given | {"run": made.written(rounds), "settings": settings}, adversary, model


def weights(case, inputs, labels, rng):
    factory, columns, settings = (made.linear, made.narrow, made.with_dropout)[case % 3], {}, {}
    if case % 4 == 1:
        inputs, labels, columns["patient"] = people(inputs, labels, rng)
        settings["data.group_column"] = "patient"
    if case % 4 == 2:
        columns["site"], settings["data.client_column"] = rng.choice(["a", "b"], ROWS), "site"
    model = sources.fitted(factory, inputs[:MEMBERS], labels[:MEMBERS], 4, decay=0.01, seed=case)
    given = sources.weights(model, factory, inputs, labels, MEMBERS, **columns)
    return given | {"settings": settings}, "model", model


def predictions(case, inputs, labels, rng):
    columns, settings = {"member": np.arange(ROWS) < MEMBERS}, {}
    if case % 3 == 1:
        inputs, labels, columns["patient_id"] = people(inputs, labels, rng)
    if case % 3 == 2:
        columns["site"], settings["data.client_column"] = rng.choice(["a", "b"], ROWS), "site"
    spare = sources.blobs(MEMBERS, seed=1000 + case)
    sets, outputs = [(inputs[:MEMBERS], labels[:MEMBERS]), spare], []
    if case < 5:
        columns["label"] = labels
        for prefix, each in zip(("", "ref1_"), sets, strict=True):
            model = sources.fitted(made.linear, *each, 4, decay=0.01)
            outputs.append(sources.by_class(sources.logits(model, inputs), f"{prefix}logit"))
    elif case < 8:
        columns["label"] = labels % 2
        for name, (x, y) in zip(("prob", "ref1_prob"), sets, strict=True):
            trees = HistGradientBoostingClassifier(max_iter=20, max_depth=3, random_state=0)
            outputs.append({name: trees.fit(x, y % 2).predict_proba(inputs)[:, 1]})
    else:
        columns["label"] = labels = inputs[:, :8].sum(axis=1) + rng.normal(size=ROWS)
        fitted = Ridge().fit(inputs[:MEMBERS], labels[:MEMBERS])
        outputs, settings["task"] = [{"prediction": fitted.predict(inputs)}] * 2, "regression"
    # Only two of the users bring a reference model unasked.
    first = sources.table(**columns | outputs[0] | outputs[case in (1, 3)])
    sources.table("fuller.parquet", **columns | outputs[0] | outputs[1])
    return {"predictions": first, "settings": settings}, "model", None


def attempts(source, case, seed):
    """The last audit, and the flags that were added after the first."""
    rng = np.random.default_rng(seed)
    given, adversary, model = source(case, *sources.blobs(ROWS, seed), rng)
    given["fail_above"] = {f"{adversary}.tpr": 0.1}
    audit = cia_cli.audit(**given)
    if audit.gate[0].outcome != "not judged":
        return audit, []
    vouch, flags = [], []
    for premise in audit.unmet(adversary):
        if "--accuracy" in (premise.remedy or ""):
            with np.load("out.npz") as others:
                right = sources.accuracy(model, others["x"], others["y"])
            given["settings"]["records.accuracy"] = round(right, 3)
            flags.append("--accuracy")
        elif "predictions.exact=true" in (premise.remedy or ""):
            given["settings"]["predictions.exact"] = True
            flags.append("--set predictions.exact=true")
        elif "ref1_" in (premise.remedy or ""):
            Path("fuller.parquet").replace(given["predictions"])
            flags.append(REFERENCE)
        elif premise.vouch:
            vouch.append(premise.vouch)
    # The same run again, which spares its shadow models.
    kept = {k: v for k, v in given.items() if k not in ("weights", "predictions", "run")}
    kept["settings"] = {} if source is simulated else given["settings"]
    return cia_cli.audit(audit.run, **kept, vouch=vouch), flags + [f"--vouch {v}" for v in vouch]


if __name__ == "__main__":
    outcomes = []
    for place, source in enumerate((simulated, recorded, weights, predictions)):
        for case in range(10 if source.__name__ in sys.argv[1:] or not sys.argv[1:] else 0):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                audit, flags = attempts(source, case, seed=10 * place + case)
            (judged,) = audit.gate
            outcomes.append((judged.outcome, REFERENCE in flags))
            said = f"{judged.figure} up to {judged.upper_end:.3f}, {judged.outcome}"
            print(f"{source.__name__} {case}: {said}", *flags, judged.reason or "", flush=True)
    by_flags, by_columns = (outcomes.count(("within", each)) for each in (False, True))
    print(f"{by_flags} of {len(outcomes)} pass by flags, and {by_columns} more with a reference")
