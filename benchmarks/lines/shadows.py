"""Shadow models, and the attack that is built on them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.lines import Options, Row, as_arrays, as_vector, compared, timed
from benchmarks.peers import baselines, run_peer
from cia_cli import train
from cia_cli.base.progress import silent
from cia_cli.base.runtime import Runtime
from cia_cli.data.sources import load_dataset
from cia_cli.kinds.base import scores_of
from cia_cli.models.architecture import choose_architecture, initial_weights
from cia_cli.schema.profile import load_profile
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from cia_cli.tasks.plain import Classification
from cia_cli.training.recipe import Job
from cia_cli.training.trainer import train_many

MEMBERS, EPOCHS, SHADOWS, POOL = 1000, 40, 2, 4000


def against_art(options: Options) -> Iterator[Row]:
    """One case, one pool, and as many shadows of one size. Timed from there to the scores."""
    settings = {"data.source": options.data, "split.members": MEMBERS, "shadows.count": SHADOWS}
    settings |= {"federation.clients": 1, "federation.rounds": 1, "training.local_epochs": EPOCHS}
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            "cifar10", settings=settings | {"runtime.device": "cpu"}, out=Path(folder, "run")
        )
        case = open_case(run.run, None, None, silent)
        case.truth.role[case.rows("fit", member=False)[POOL:]] = "unused"
        rows, records = case.rows("evaluate"), case.dataset.records
        member, spec = case.truth.member[rows], installed().find(MembershipAttack, "prediction")

        def attack() -> float:
            scores = scores_of(case, spec, rows)
            return auc(scores[member], scores[~member]).value

        ours = timed(attack)
        work = as_arrays(pool=records[case.rows("fit", member=False)], candidates=records[rows])
        work |= as_vector(case.rounds[-1].result()) | {"member": member}
    work |= {"shadows": SHADOWS, "epochs": EPOCHS, "size": MEMBERS}
    name = f"CPU: the shadow-model attack, {SHADOWS} shadows of {MEMBERS:,} records"
    yield compared(name, "art", run_peer("art", work, options.peers), ours, "AUC")


def stacked(options: Options) -> Iterator[Row]:
    """Without early stopping, so that both sides take the same steps."""
    settings = {"data.source": options.data, "runtime.trainer": "stacked", **options.settings}
    profile = load_profile("cifar10", settings)
    records, runtime = (
        load_dataset(profile, Classification()).records,
        Runtime.create(profile.runtime),
    )
    architecture, count = choose_architecture("cnn", (3, 32, 32), 10), profile.shadows.count or 100
    share = profile.split.members
    size, epochs = share if share >= 1 else round(share * 50_000), 5 * options.rounds
    samples = [np.random.default_rng(n).choice(50_000, size, replace=False) for n in range(count)]
    starts = [initial_weights(architecture, n, runtime) for n in range(count)]
    test = baselines.part(as_arrays(test=records[50_000:]), "test", runtime.device)

    def one_after_another() -> float:
        for rows, start in zip(samples, starts, strict=True):
            data = baselines.part(as_arrays(own=records[rows]), "own", runtime.device)
            model = baselines.train(baselines.cnn(as_vector(start), runtime.device), *data, epochs)
        return baselines.accuracy(model, test)

    def together() -> float:
        pairs = enumerate(zip(samples, starts, strict=True))
        jobs = (
            Job(start, records[rows], profile.training, epochs, n) for n, (rows, start) in pairs
        )
        *_, last = train_many(architecture, jobs, runtime)
        return baselines.accuracy(baselines.cnn(as_vector(last), runtime.device), test)

    sides = timed(one_after_another), timed(together)
    yield compared(f"Stacked: {count} shadow models", "one after another", *sides, "accuracy")
