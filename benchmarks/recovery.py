"""Attribute inference, reconstruction and secrets, with and without defences, as Markdown tables.

    python -m benchmarks.recovery EXPERIMENT... --pictures CIFAR --tweets TWEETS.parquet

Runs are kept under --out, and a repeated command uses them again.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_diabetes

import cia_cli
from benchmarks.tables import percent, print_table

FEW = {"federation.partition": "iid", "runtime.workers": 0}
DEFENCES = {
    "none": {},
    "top-k, 10%": {"defence.top-k.keep": 0.1},
    "noise 0.001": {"defence.client-noise": {"clip": 2, "noise": 0.001}},
    "DP-SGD, epsilon 8": {"defence.dp-sgd.epsilon": 8},
}
ADAM = {"training.optimiser": "adam", "training.learning_rate": 0.001}


def trained(name: str, settings: dict, profile: str = "digits") -> str:
    settings = FEW | settings | {"seed": OPTIONS.seed}
    out = OPTIONS.out / "".join(filter(str.isalnum, name))
    return cia_cli.train(profile, settings=settings, out=out, resume=True).run


def trained_on(source: str, name: str, settings: dict) -> str:
    return trained(f"{Path(source).stem} {name}", settings | {"data.source": source})


def table_file(name: str, columns: dict) -> str:
    OPTIONS.out.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path := OPTIONS.out / f"{name}.parquet")
    return str(path)


def generated() -> dict:
    """30 numbers, a label that they partly predict, and a column of 4 values that nothing does."""
    rng = np.random.default_rng(OPTIONS.seed)
    numbers = rng.normal(size=(3500, 30))
    label = (numbers @ rng.normal(size=(30, 4)) + 3 * rng.normal(size=(3500, 4))).argmax(axis=1)
    columns = {f"x{n}": each for n, each in enumerate(numbers.T)}
    columns |= {"hidden": rng.choice(list("abcd"), 3500), "label": label}
    sizes = {"split.members": 700, "federation.clients": 5, "federation.rounds": 12}
    return sizes | {"data.source": table_file("generated", columns)}


def diabetes() -> dict:
    data = load_diabetes(scaled=False)
    columns = dict(zip(data.feature_names, data.data.T, strict=True)) | {"label": data.target}
    return {"data.source": table_file("diabetes", columns), "task": "regression"}


def attribute() -> None:
    settings, rows = generated(), []
    runs = {f"Generated, {name}": ("hidden", settings | own) for name, own in DEFENCES.items()}
    runs |= {"Generated, Adam": ("hidden", settings | ADAM)}
    runs |= {"Diabetes, sex": ("sex", diabetes() | {"split.members": 0.4})}
    for name, (column, own) in runs.items():
        method = None if name in ("Generated, none", "Diabetes, sex") else "trajectory"
        found = cia_cli.attack_attribute(column, method=method, run=trained(name, own))
        for each in found.model_dump()["adversaries"]:
            keys = ("accuracy", "baseline", "non_members", "non_member_baseline")
            rows.append([name, each["view"], *(percent(each[key]) for key in keys)])
            print(*rows[-1], flush=True)
    print_table(["Run", "View", "Members", "Baseline", "Non-members", "Their baseline"], rows)


def one_step(count: int) -> dict:
    sizes = {"training.batch_size": count, "federation.clients": 2, "federation.rounds": 1}
    return sizes | {"federation.protocol": "sgd", "model.name": "cnn", "split.most": 3000}


def whole_round(count: int, epochs: int, batch: int, clients: int = 2) -> dict:
    sizes = {"split.members": clients * count, "federation.clients": clients, "split.most": 3000}
    local = {"training.local_epochs": epochs, "training.batch_size": batch}
    return sizes | local | {"federation.rounds": 1}


def reconstructed(runs: dict, method: str, source: str) -> None:
    rows = []
    for name, settings in runs.items():
        run = trained_on(source, name, settings)
        last = settings["federation.rounds"]
        found = cia_cli.attack_reconstruct(method, run=run, round=last).reconstruction
        likeness = (f"{each.value:.2f}" for each in (found.similarity, found.baseline_similarity))
        shares = (f"{100 * each.value:.0f}" for each in (found.recovered, found.baseline))
        rows.append([name, found.records, found.steps, *shares, *likeness])
        print(*rows[-1], flush=True)
    print_table(["Run", "Records", "Steps", "Recovered", "Baseline", "Likeness", "Baseline"], rows)


UNDEFENDED = {f"One step of {count}": one_step(count) for count in (1, 8, 32)}
UNDEFENDED |= {"A round of 16": whole_round(16, 5, 8), "A round of 128": whole_round(128, 2, 32)}


def inversion() -> None:
    runs = UNDEFENDED | {f"One step of 8, {n}": one_step(8) | d for n, d in DEFENCES.items() if d}
    runs |= {"One step of 8, in round 300": one_step(8) | {"federation.rounds": 300}}
    runs |= {"A round of 16, Adam": whole_round(16, 5, 8) | ADAM}
    reconstructed(runs, "inversion", OPTIONS.pictures)


def rows() -> None:
    mlp = {"model.name": "mlp"}
    runs = {f"One step of {count}": one_step(count) | mlp for count in (8, 32, 128)}
    runs |= {"A round of 32": whole_round(32, 5, 16), "A round of 140": whole_round(140, 5, 64)}
    runs |= {f"One step of 8, {n}": one_step(8) | mlp | own for n, own in DEFENCES.items() if own}
    reconstructed(runs, "inversion", generated()["data.source"])


def malicious() -> None:
    hidden = {"defence.secure-aggregation": {}}
    step = one_step(16) | {"federation.clients": 4} | hidden
    runs = {f"One step, {name}": step | own for name, own in DEFENCES.items()}
    runs["A round"] = whole_round(16, 5, 8, clients=4) | hidden
    runs["A round, DP-SGD"] = runs["A round"] | {"defence.dp-sgd.epsilon": 8}
    runs["A round, Adam"] = runs["A round"] | ADAM
    reconstructed(runs, "malicious-server", OPTIONS.pictures)


def secrets() -> None:
    settings = {"data.source": OPTIONS.tweets, "data.inputs": ["text"], "canaries": 20}
    settings |= {"data.secret": "My PIN is ######", "split.members": 64, "split.most": 400}
    settings |= {"split.test": 100}
    settings |= {"federation.clients": 2, "federation.rounds": 2, "training.local_epochs": 8}
    settings |= {"training.batch_size": 8, "training.learning_rate": 0.003}
    lines = []
    for name in ("none", "DP-SGD, epsilon 8"):
        run = trained(f"secrets {name}", settings | DEFENCES[name], "language-model")
        found = cia_cli.attack_secrets(method="trajectory", run=run).secrets
        taken = (percent(each.model_dump()) for each in (found.extracted, found.baseline))
        bits = (f"{e.planted.value:.1f} / {e.withheld.value:.1f}" for e in found.exposures)
        lines.append([name, *taken, *bits])
        print(*lines[-1], flush=True)
    print_table(["Defence", "Extracted", "Withheld", "Exposure: model", "Server"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    every = ("attribute", "inversion", "rows", "malicious", "secrets")
    parser.add_argument("experiments", nargs="+", choices=every)
    parser.add_argument("--pictures", default="cifar10", help="as for cia fl train --data")
    parser.add_argument("--tweets", help="a table with a column text")
    parser.add_argument("--out", type=Path, default=Path("runs/recovery"))
    parser.add_argument("--seed", type=int, default=0)
    OPTIONS = parser.parse_args()
    for experiment in OPTIONS.experiments:
        print(f"## {experiment}\n", flush=True)
        globals()[experiment]()
