"""Measures `trajectory` on real networks, recipes and defences, and prints a Markdown table.

It trains each row's run under --out, or goes on from the run and the cache that are there. Times
are the processor's, and mean something only for a fresh folder.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.tables import decimal, peak_gigabytes, percent, print_table
from cia_cli import train
from cia_cli.base.progress import silent
from cia_cli.kinds.base import scores_by_row, scores_of
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, SourceAttack
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.strength import empirical_epsilon, telling_threshold
from cia_cli.stats.thresholds import Threshold

NETWORKS = Path(__file__).with_name("networks.py")
ADAM = {"training.optimiser": "adam", "training.learning_rate": 0.001}
FLOWER = ADAM | {"model.name": f"{NETWORKS}:flower_cnn", "federation.rounds": 20}
TRANSFORMER = {"model.name": f"{NETWORKS}:vision_transformer", "training.optimiser": "adamw"}
DP_SGD = {"training": {"local_epochs": 2, "batch_size": 200, "learning_rate": 0.2}}
TWEETS = {"data.inputs": ["text"], "data.group_column": ""}
ROWS = {
    "resnet": ("resnet", {}),
    "resnet-pretrained": ("resnet-pretrained", {}),
    "flower": ("resnet", FLOWER),
    "flower-augmented": ("resnet", FLOWER | {"training.augment": "crop-flip"}),
    "transformer": ("resnet", ADAM | TRANSFORMER),
    "top-k": ("defences", {"defence.top-k.keep": 0.1}),
    "random-k": ("defences", {"defence.random-k.keep": 0.1}),
    "noise": ("defences", {"defence.client-noise": {"clip": 2, "noise": 0.001}}),
    "more-noise": ("defences", {"defence.client-noise": {"clip": 2, "noise": 0.01}}),
    "dropout": ("defences", {"defence.dropout.rate": 0.5}),
    "dp-sgd": ("defences", DP_SGD | {"defence.dp-sgd.epsilon": 8}),
    "paper": ("cifar10", {}),
    "language-model": ("language-model", TWEETS),
    "minilm-lora": ("lora", TWEETS | {"data.label": "sentiment", "data.drop_repeats": True}),
}
COLUMNS = ["Row", "Attack", "Test accuracy", "TPR at 1%", "FPR", "TPR at 0.1%", "AUC", "Source"]
COLUMNS += ["Empirical epsilon"]
DELTA = 1e-5


def sample(case: RunCase, records: int) -> RunCase:
    """So many members, non-members and calibration records."""
    role = case.truth.role.copy()
    for name, member in (("evaluate", True), ("evaluate", False), ("calibrate", False)):
        role[case.rows(name, member=member)[records:]] = "unused"
    return replace(case, truth=replace(case.truth, role=role))


def figures(case: RunCase, spec: MembershipAttack) -> list[str]:
    scores = scores_by_row(case, spec, "evaluate", "calibrate")
    rows = case.rows("evaluate", member=True)
    members, others = scores[rows], scores[case.rows("evaluate", member=False)]
    calibration = scores[case.rows("calibrate")]

    def flagged(values: object, rate: float) -> str:
        if len(calibration) * rate < 2:
            return ""
        return percent(Threshold.calibrated(calibration, rate).measure(values, share).model_dump())

    source = ""
    if spec.view == "server":
        guesses = scores_of(case, installed().find(SourceAttack, spec.name), rows).argmax(axis=1)
        source = percent(share(guesses == case.truth.owner[rows]).model_dump())
    rates = flagged(members, 0.01), flagged(others, 0.01), flagged(members, 0.001)
    # The calibration records and half of the members choose the threshold for the other half.
    at = telling_threshold(members[::2], calibration, DELTA)
    epsilon = empirical_epsilon(members[1::2] > at, others > at, DELTA)
    return [*rates, decimal(auc(members, others).model_dump()), source, f"{epsilon:.2f}"]


def measure(row: str, options: argparse.Namespace) -> None:
    (profile, settings), run = ROWS[row], options.out / row
    common = {"data.source": options.data, "seed": options.seed, "runtime.workers": 0}
    started = time.process_time()
    train(profile=profile, settings=settings | common, out=run, resume=True)
    print(f"{row}: trained in {time.process_time() - started:.0f} s", flush=True)
    model = {key: value for key, value in settings.items() if key == "model.name"}
    lines, whole = [], open_case(run, None, model, silent)
    for name in options.attacks:
        spec = installed().find(MembershipAttack, name)
        case = sample(whole.seen_by(spec), options.records)
        started = time.process_time()
        roles = ("evaluate",) if options.timed else ("evaluate", "calibrate")
        scores_by_row(case, spec, *roles)
        took = f"{time.process_time() - started:.0f} s and {peak_gigabytes():.1f} GB at most"
        print(f"{row}: {name} scored {len(case.rows(*roles)):,} records in {took}", flush=True)
        accuracy = f"{100 * case.final.test_accuracy.value:.1f}"
        lines.append([row, f"`{name}`", accuracy, *figures(case, spec)])
    print_table(COLUMNS, lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--data", default="cifar10", help="as for cia fl train")
    parser.add_argument("--out", type=Path, default=Path("runs/power"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--records", type=int, default=1000, help="of each of the three kinds")
    parser.add_argument("--attacks", nargs="*", default=["trajectory"])
    parser.add_argument("--timed", action="store_true", help="time the evaluated records alone")
    arguments = parser.parse_args()
    for each in arguments.rows:
        measure(each, arguments)
