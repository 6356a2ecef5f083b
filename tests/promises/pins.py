"""Seeded commands whose JSON is pinned, and the script that pins their figures again.

    OMP_NUM_THREADS=1 python -m tests.promises.pins NAME...

That rewrites pinned/figures/NAME.json, for an attack that was changed on purpose. A name's keys in
pinned/keys.json are written once, when the name is new, and never again.
"""

import json
import os
import shlex
import sys
import tempfile
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

from typer.testing import CliRunner

from cia_cli.commands.main import app

USER = Path(__file__).resolve().parent / "user"
PINNED = USER.parent / "pinned"

# Prose, times, what depends on the machine, and lists that grow with each new plugin.
NOT_FIGURES = {
    *("warnings", "reason", "summary", "paper", "description", "unfit_to_judge", "columns"),
    *("created", "seconds", "seconds_per_image", "versions", "hardware", "model_fingerprint"),
    *("skipped", "not_applicable"),
}


@dataclass(frozen=True)
class Case:
    command: str
    after: str | None = None
    """The case that makes its run or its model."""
    slack: float = 0.002
    """How far another processor may move a figure, besides carrying a record over a threshold."""
    exit_code: int = 0


def sets(*assignments):
    return " ".join(f"--set {each}" for each in assignments)


def on_fedavg(command, **others):
    return Case(f"attack {command} --run fedavg", "train-fedavg", **others)


def with_shadows(method, *assignments):
    options = sets("shadows.count=2", *assignments)
    return on_fedavg(f"mia --method {method} --fpr 0.1 {MODEL} {options}", slack=0.02)


MODEL = "--model tiny_models:dense"
T2I = "--model bed/model --method loss --method pia"
CASES = {
    "train-fedavg": Case(
        f"fl train {MODEL} --clients 3 --alpha 1 --rounds 3 --local-epochs 2 --seed 1 --out fedavg"
    ),
    "train-sgd": Case(
        f"fl train {MODEL} --protocol sgd --clients 3 --rounds 12 --defence client-noise "
        "--seed 2 --out sgd"
    ),
    "train-dp-sgd": Case(
        f"fl train {MODEL} --clients 2 --rounds 2 --local-epochs 1 --defence dp-sgd "
        f"{sets('defence.dp-sgd.noise=1')} --seed 3 --out private"
    ),
    "mia-loss": on_fedavg(f"mia --method loss --fpr 0.1 --fpr 0.01 --prior 0.2 {MODEL}"),
    "mia-grad": on_fedavg(f"mia --method grad {MODEL}"),
    "mia-fedmia": on_fedavg(f"mia --method fedmia {MODEL}"),
    "mia-fedmia-sgd": Case(f"attack mia --method fedmia --run sgd {MODEL}", "train-sgd"),
    "sia-loss": on_fedavg(f"sia {MODEL}"),
    "chain": on_fedavg(f"chain --mia loss --sia fedmia --fpr 0.1 --round 2 {MODEL}"),
    # With three clients fedmia misses the positive control, so the gate is not judged.
    "audit": Case(
        f"audit fedavg --only loss --only fedmia --fail-above server.auc=1 {MODEL}",
        "train-fedavg",
        exit_code=3,
    ),
    "prediction": with_shadows("prediction", "membership.prediction.steps=20"),
    "lira": with_shadows("lira"),
    "rmia": with_shadows("rmia"),
    "trajectory": on_fedavg(f"chain --mia trajectory --sia trajectory {MODEL}"),
    "trajectory-plain": on_fedavg(f"chain --mia trajectory-plain --sia trajectory-plain {MODEL}"),
    "trajectory-aggregate": on_fedavg(f"mia --method trajectory-aggregate {MODEL}"),
    "trajectory-participant": on_fedavg(f"mia --method trajectory-participant {MODEL}"),
    "embedding-words": Case(
        "attack embedding --model tiny_models:Words --rounds 12 --seed 4 --out words"
    ),
    "property": Case(
        f"attack property {MODEL} --rounds 30 --control --seed 5 --out property "
        + sets("property.property-classifier.trees=20"),
        slack=0.2,
    ),
    "t2i-testbed": Case(
        "t2i testbed --out bed "
        + sets("testbed.members=4", "testbed.calibration_non_members=5")
        + " "
        + sets("testbed.steps=10", "testbed.autoencoder_steps=10")
    ),
    "t2i-calibrate": Case(
        f"t2i calibrate {T2I} --non-members bed/calibration/non-members --out calibration",
        "t2i-testbed",
    ),
    "t2i-infer": Case(
        "t2i infer bed/evaluation/members --calibration calibration --method loss --fpr 0.25",
        "t2i-calibrate",
    ),
    "t2i-evaluate": Case(
        f"t2i evaluate {T2I} --members bed/evaluation/members --calibration calibration "
        "--non-members bed/evaluation/non-members --fpr 0.25",
        "t2i-calibrate",
    ),
}


@dataclass
class Bench:
    """A folder in which each case runs at most once."""

    folder: Path
    documents: dict = field(default_factory=dict)

    def document(self, name):
        if name not in self.documents:
            case = CASES[name]
            if case.after:
                self.document(case.after)
            with chdir(self.folder):
                words = [*shlex.split(case.command), "--json"]
                result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == case.exit_code, result.output
            relative = result.stdout.replace(f"{self.folder.resolve()}/", "")
            self.documents[name] = json.loads(relative)
        return self.documents[name]


def shape(value):
    """The keys of a document, nested as they are, down to the JSON type of each value."""
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    if isinstance(value, list):
        merged = None
        for each in value:
            merged = merge(merged, shape(each))
        return [merged]
    kinds = {type(None): None, bool: "boolean", str: "string"}
    return kinds.get(type(value), "number")


def merge(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: merge(one.get(key), other.get(key)) for key in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    return other if one is None else one


def lost(before, now, path=""):
    """The paths in one shape that another lacks or gives a new type. Null fits any shape."""
    if before is None or now is None:
        return []
    if isinstance(before, dict) and isinstance(now, dict):
        missing = [f"{path}.{key}" for key in before if key not in now]
        within = (lost(before[key], now[key], f"{path}.{key}") for key in before if key in now)
        return missing + [each for paths in within for each in paths]
    if isinstance(before, list) and isinstance(now, list):
        return lost(before[0], now[0], f"{path}[]")
    return [] if before == now else [path]


def leaves(value, without=(), path=""):
    """Each value by its path. A figure stays whole with its interval, and a list has its length."""
    if isinstance(value, dict) and value.keys() >= {"value", "low", "high"}:
        return {path: [value["value"], value["low"], value["high"]]}
    if isinstance(value, dict):
        found, parts = {}, {f"{path}.{k}": each for k, each in value.items() if k not in without}
    elif isinstance(value, list):
        found, parts = {f"{path}#": len(value)}, {f"{path}[{n}]": v for n, v in enumerate(value)}
    else:
        return {path: value}
    for inner, each in parts.items():
        found |= leaves(each, without, inner)
    return found


def figures(document):
    # A curve's points shift in number and place when two scores swap.
    return leaves(document, {*NOT_FIGURES, "roc"})


def moved(pinned, now, slack=None):
    """The figures that differ, each as (pinned, now). Without `slack`, to the last digit."""
    return {
        path: (value, now.get(path, "missing"))
        for path, value in pinned.items()
        if path not in now or not _is_near(path, value, now[path], slack)
    }


def slack_unless_exact(slack):
    return None if os.environ.get("CIA_EXACT_PINS") == "1" else slack


def _is_near(path, pinned, now, slack):
    if slack is None or pinned is None or now is None:
        return pinned == now
    key = path.rpartition(".")[2]
    if isinstance(pinned, list):
        # One record moves a figure by a small part of its interval, whatever the sample's size.
        room = slack + (pinned[2] - pinned[1]) / (20 if key == "auc" else 5)
        return all(abs(a - b) <= room for a, b in zip(pinned, now, strict=True))
    if key in ("true_positives", "false_positives"):
        return abs(pinned - now) <= 2 + 100 * slack
    if isinstance(pinned, float):
        room = 0.1 if key in ("empirical_epsilon", "strength") else slack
        return abs(pinned - now) <= room * max(1, abs(pinned))
    return pinned == now


def read(name):
    return json.loads((PINNED / f"{name}.json").read_text("utf-8"))


def write(name, entries):
    """One entry a line, so that a diff shows which have changed."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (PINNED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main(names):
    if not names or set(names) - CASES.keys():
        sys.exit(f"Name the entries to pin again, from: {', '.join(CASES)}")
    sys.path.insert(0, str(USER))
    os.environ.pop("CIA_RUNS", None)
    keys = read("keys")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for name in names:
            document = bench.document(name)
            write(f"figures/{name}", figures(document))
            keys.setdefault(name, shape(document))
    write("keys", keys)


if __name__ == "__main__":
    main(sys.argv[1:])
