"""Melis et al.'s experiments on LFW and on the airline tweets, as Markdown tables.

    python -m benchmarks.participant --faces LFW.parquet --tweets TWEETS.parquet [EXPERIMENT ...]

Each run has a process of its own, so that its peak memory is its own. Results are kept under
--out, and a repeated command goes on from them.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from benchmarks.tables import decimal, peak_gigabytes, percent, print_table

SHORT = {"federation.rounds": 400, "storage.keep_rounds": 1}
PLAIN = {"property.property-classifier.whiten": False}
AIRLINES = [
    *("united", "unitedairlines", "ua", "ual", "usairways", "usair", "airways", "us"),
    *("americanair", "american", "americanairlines", "aa", "southwestair", "southwest", "swa"),
    *("jetblue", "jb", "delta", "virginamerica", "virgin", "united's", "jetblue's"),
]


def attack(kind: str, out: Path, arguments: dict) -> dict:
    import cia_cli

    began = time.perf_counter()
    document = getattr(cia_cli, f"attack_{kind}")(out=out, resume=True, **arguments)
    cost = {"seconds": time.perf_counter() - began, "gigabytes": peak_gigabytes()}
    return document.model_dump(mode="json") | cost


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.peak = options, 0.0

    def run(self, name: str, kind: str, settings: dict, **arguments: object) -> dict:
        # The published tables were measured with a split by rows.
        arguments["settings"] = {"data.group_column": ""} | settings
        kept = self.options.out / f"{name}.json"
        if not kept.exists():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                result = pool.submit(attack, kind, self.options.out / name, arguments).result()
            kept.write_text(json.dumps(result))
        result = json.loads(kept.read_text())
        self.peak = max(self.peak, result["gigabytes"])
        return result

    def on_faces(self, name: str, settings: dict, **arguments: object) -> dict:
        settings = {"data.source": self.options.faces} | settings
        return self.run(name, "property", profile="faces", settings=settings, **arguments)

    def eyeglasses(self) -> None:
        runs = {
            "1,200 rounds": self.on_faces("eyeglasses", {}, tsne=True),
            "1,200, the paper's features": self.on_faces("eyeglasses-plain", PLAIN),
            "400 rounds": self.on_faces("clients-2", SHORT | {"federation.clients": 2}),
            "400, classes matched": self.on_faces(
                "matched", SHORT | {"scenario.match_labels": True}
            ),
        }
        print_properties(runs)
        by_epoch = runs["1,200 rounds"]["property"]["by_epoch"]
        rows = [
            [e["round"], f"{e['epoch']:.1f}", decimal(e["auc"]), percent(e["test_accuracy"])]
            for e in by_epoch
        ]
        print_table(["Round", "Epoch", "AUC", "Test accuracy"], rows)

    def shuffled(self) -> None:
        """Half of them among 12, and half with an active attacker."""
        settings = SHORT | {"scenario.shuffle": True, "federation.rounds": 100, "data.size": 24}
        forms = [{"federation.clients": 12}, {"scenario.active": 0.7}] * 4
        runs = [
            self.on_faces(f"shuffled-{n}", settings | form | {"seed": n})
            for n, form in enumerate(forms)
        ]
        values = [run["property"]["auc"]["value"] for run in runs]
        mean, error = statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5
        each = ", ".join(f"{value:.3f}" for value in values)
        print(f"Shuffled: mean AUC {mean:.3f}, standard error {error:.3f} ({each})\n")

    def active(self) -> None:
        """Two pictures of one person in a batch of 32. They are small, which hides him better."""
        settings = SHORT | {"data.size": 24, "data.property": "person=2382"}
        settings |= {"scenario.fraction": 1 / 16, "scenario.match_labels": True}
        settings |= {"federation.rounds": 500, "training.learning_rate": 0.03}
        runs = {}
        for seed, weight in product((0, 2, 3), (0, 0.7)):
            own = settings | {"scenario.active": weight, "seed": seed}
            runs[f"seed {seed}, a = {weight}"] = self.on_faces(f"active-{weight}-{seed}", own)
        print_properties(runs)

    def participants(self) -> None:
        counts = (12, 2)
        print_properties(
            {k: self.on_faces(f"clients-{k}", SHORT | {"federation.clients": k}) for k in counts}
        )

    def averaging(self) -> None:
        settings = {"federation.protocol": "fedavg", "federation.rounds": 100}
        settings |= {"scenario.share": 1, "scenario.fraction": 0.8, "storage.keep_rounds": 1}
        rows = []
        for count in (3, 5):
            own = {"data.property": "person=2382", "federation.clients": count}
            figures = self.on_faces(f"averaging-{count}", settings | own)["property"]
            means = (decimal(each["mean_score"]) for each in (figures, figures["control"]))
            rows.append([count, *means, decimal(figures["auc"])])
        print_table(["Participants", "Mean score", "In the control", "AUC"], rows)

    def occurrence(self) -> None:
        settings = {"data.property": "person=2382", "federation.rounds": 900}
        settings |= {"scenario.present": [[250, 400], [600, 750]], "scenario.match_labels": True}
        run = self.on_faces("occurrence", settings | {"scenario.fraction": 0.5})
        print_properties({"person 2382": run})
        print(f"Plot: {run['plots'][0]}\n")

    def embedding(self) -> None:
        settings = {"data.source": self.options.tweets, "data.label": "sentiment"}
        rows = []
        for size in (32, 64, 128, 256, 512):
            own = settings | {"training.batch_size": size}
            run = self.run(f"embedding-{size}", "embedding", settings=own)
            figures = (decimal(run["embedding"][key]) for key in ("precision", "recall", "auc"))
            rows.append([size, *figures, f"{run['member_share']:.3f}"])
        print_table(["Batch", "Precision", "Recall", "AUC", "Share of members"], rows)

    def airline(self) -> None:
        runs = {}
        for name, words in (("left-in", []), ("taken-out", AIRLINES)):
            settings = {"data.source": self.options.tweets, "data.remove_words": words}
            runs[name] = self.run(
                f"airline-{name}", "property", profile="tweets", settings=settings
            )
            print(name, ", ".join(each["word"] for each in runs[name]["property"]["words"]))
        print_properties(runs)


def print_properties(runs: dict) -> None:
    rows = [
        [
            name,
            *(decimal(run["property"][key]) for key in ("auc", "label_only_auc")),
            f"{run['property']['correlation']:.2f}",
            percent(run["test_accuracy"]),
        ]
        for name, run in runs.items()
    ]
    print_table(["Setting", "AUC", "From the classes alone", "Correlation", "Test accuracy"], rows)


EXPERIMENTS = (
    *("eyeglasses", "shuffled", "active", "participants"),
    *("averaging", "occurrence", "embedding", "airline"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help=f"any of: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--faces", required=True)
    parser.add_argument("--tweets", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/participant"))
    bench = Bench(parser.parse_args())
    for experiment in bench.options.experiments or EXPERIMENTS:
        print(f"## {experiment}\n", flush=True)
        getattr(bench, experiment)()
    print(f"Peak resident memory of any run: {bench.peak:.2f} GB")
