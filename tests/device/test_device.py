"""The quickest paths on a simulated GPU, and what they ask of it.

The simulator changes torch for its whole process, so each check runs in a fork.
"""

import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

from cia_cli.base.references import named_by_user
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.stream import Round, held
from cia_cli.models.architecture import choose_architecture, initial_weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.signals.cached import Signals
from cia_cli.signals.matching import Matching
from cia_cli.training.outline import Workload
from cia_cli.training.recipe import Job, Recipe
from cia_cli.training.trainer import train_many
from cia_plugins.defences import DpSgdOptions
from cia_plugins.defences.dp_sgd import DpSgd
from cia_plugins.updates.views import views_of
from tests.device.__main__ import main
from tests.diffusion import small
from tests.forking import forked
from tests.samples import CPU, random_records
from tests.user_models import reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="for torch 2.14 alone"),
    pytest.mark.skipif(torch.accelerator.is_available(), reason="a fork cannot use a real GPU"),
]
_CROPPED = {"augment": "crop-flip"}
_WAYS = {}, {"models": 3}, {"private": True}, _CROPPED, _CROPPED | {"models": 3}


def run_apart(function, *arguments):
    import_module("torch._dynamo")  # Optimisers import it, which would take each fork a second.
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    process = forked(function, *arguments, output=output)
    os.close(output)
    process.join(300)
    process.kill()
    assert process.exitcode == 0, Path("output").read_text()
    print(printed := Path("output").read_text())
    return printed


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ("cuda", "rules fl_train bfloat16 attack_chain stacked_trainer"),
        ("mps", "rules fl_train attack_chain private_training t2i_small"),
    ],
    ids=["cuda", "mps"],
)
def test_the_quickest_paths_keep_to_the_devices_rules(rules, names):
    small.model(), small.model(seed=1)  # Made here, so that other tests share them.
    printed = run_apart(main, "--rules", rules, *names.split())
    assert [line.split()[1] for line in printed.splitlines() if line[:3] == "ok "] == names.split()


def asked_of_the_device(records, models=1, private=False, **recipe):
    """The kernels, copies and waits of two steps of training, each on so many `records`."""
    from tests.device.simulator import counts

    architecture = choose_architecture(named_by_user(reference("on_digits")), (1, 8, 8), 10)
    start = initial_weights(architecture, 0, CPU)
    options = TrainingOptions(batch_size=records, **recipe)
    learner = DpSgd(DpSgdOptions(noise=0)).learner(Workload(2 * records, records, 1))
    job = Job(start, random_records(2 * records, (1, 8, 8)), options, epochs=1, seed=0)
    job = replace(job, learner=learner if private else None)
    counts.clear()
    list(train_many(architecture, [job] * models, Runtime.create()))
    return {what: counts[what].total() for what in ("kernels", "syncs", "to host", "to device")}


def asked_by_matches(records):
    from tests.device.simulator import counts

    architecture = choose_architecture("cnn", (1, 8, 8), 4)
    start, end = (initial_weights(architecture, seed, CPU) for seed in (0, 1))
    views = views_of(Recipe(TrainingOptions(**_CROPPED)), own := random_records(40, (1, 8, 8)), 3)
    how = Matching(own=own, tensors=(next(iter(start)), "output.weight"), views=views)
    signals = Signals(architecture, Runtime.create(), Cache(Path(f"cache-{records}")))
    counts.clear()
    round = Round(1, held(start), held(end), (), ())
    signals.matches(round, [round.result], random_records(records, (1, 8, 8), seed=1), how)
    return {what: counts[what].total() for what in ("kernels", "syncs", "to host", "to device")}


def compare_counts():
    from tests.device.paths import use_device

    use_device("cuda")
    for way in _WAYS:
        count = partial(asked_of_the_device, optimiser="adam", proximal=0.1, **way)
        assert count(8)["kernels"] > 0
        assert count(8) == count(32), way
    few, many = asked_of_the_device(8, models=2), asked_of_the_device(8, models=12)
    assert (few["kernels"], few["syncs"]) == (many["kernels"], many["syncs"])
    assert asked_by_matches(4) == asked_by_matches(200)


def test_kernels_do_not_grow_with_the_records_in_a_batch_or_the_models_in_a_stack():
    run_apart(compare_counts)
