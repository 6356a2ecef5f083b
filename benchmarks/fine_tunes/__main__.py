"""Trains a fine-tune, and audits its folder as `cia audit --weights` does by default.

python -m benchmarks.fine_tunes SETTING --data DATA --work DIR [--seed N] [--non-members N]
    [--untrained] [--only ATTACK] [--memaudit]

DATA holds airline-tweets.parquet and cifar10-jpeg/. A model that is already in DIR is used again.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from sklearn.metrics import auc, roc_curve

from benchmarks.audit_time import print_attacks, say_estimate
from benchmarks.counting import counted
from benchmarks.fine_tunes import own_loss, training
from benchmarks.peers import run_peer
from benchmarks.tables import peak_gigabytes, print_table
from cia_cli import audit

SETTINGS = {
    "lora": training.language_model,
    "classifier": training.classifier,
    "pictures": training.pictures,
    "chat": training.chat,
} | {name: partial(own_loss.train, name) for name in own_loss.MODELS}
FOR_MEMAUDIT = 500


def first(file: Path, count: int | None, folder: Path) -> Path:
    """A file of its first records."""
    if count is None:
        return file
    if file.suffix == ".npz":
        np.savez(folder / file.name, **{name: each[:count] for name, each in np.load(file).items()})
    else:
        pq.write_table(pq.read_table(file)[:count], folder / file.name)
    return folder / file.name


def by_cia(work: Path, given: argparse.Namespace, training_time: float | None) -> None:
    model, suffix = {"weights": work / "model"}, "parquet"
    if given.setting == "pictures":
        model = {"weights": work / "model.safetensors", "model": "timm:resnet18.a1_in1k"}
        suffix = "npz"
    with tempfile.TemporaryDirectory(dir=work) as folder, counted() as passes:
        began = time.process_time()
        result = audit(
            **model,
            members=work / f"{'neither' if given.untrained else 'members'}.{suffix}",
            non_members=first(work / f"non-members.{suffix}", given.non_members, Path(folder)),
            only=given.only,
            fail_above={"model.tpr": 0.1},
            out=Path(folder, "run"),
            progress=say_estimate,
        )
    took = time.process_time() - began
    holder = result.adversary("model")
    print_attacks(result)
    print(f"{holder.verdict}; gate: {result.gate[0].outcome}; {holder.counts}")
    print(*result.warnings, result.extraction, sep="\n")
    print(f"{passes}. The peak was {peak_gigabytes():.1f} GB.")
    print(f"The audit took {took:.0f} processor seconds.")
    if training_time:
        print(f"The training took {training_time:.0f}: a ratio of {took / training_time:.2f}.")


def by_memaudit(work: Path, peers: Path) -> None:
    """Its threshold is read off the scored non-members, which flatters it a little."""
    sides = (pq.read_table(work / f"{name}.parquet") for name in ("members", "non-members"))
    texts = [text for side in sides for text in side["text"].to_pylist()[:FOR_MEMAUDIT]]
    found = run_peer("memaudit", {"model": str(work / "model"), "texts": texts}, peers)
    fpr, tpr, _ = roc_curve(np.arange(len(texts)) < FOR_MEMAUDIT, found["scores"])
    row = f"{auc(fpr, tpr):.3f}", f"{tpr[fpr <= 0.01].max():.1%}", f"{found['seconds']:.0f}"
    print_table(("", "AUC", "TPR at 1%", "Processor seconds"), [("memaudit", *row)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peers", type=Path, default=Path("runs/peers"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--non-members", type=int, help="give the audit only so many")
    parser.add_argument("--untrained", action="store_true", help="members that never trained")
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--memaudit", action="store_true", help="run it in place of cia")
    given = parser.parse_args()
    work = given.work.absolute() / f"{given.setting}-{given.seed}"
    training_time = None
    if not any(work.glob("model*")):
        work.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(given.seed)
        train = SETTINGS[given.setting]
        train = partial(train, peers=given.peers) if given.setting == "chat" else train
        train(given.data, work, given.seed)
        training_time = sum(training.SECONDS)
    by_memaudit(work, given.peers) if given.memaudit else by_cia(work, given, training_time)


if __name__ == "__main__":
    main()
