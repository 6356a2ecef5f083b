from dataclasses import replace

import pytest
import torch

from cia_cli.base.hashing import digest
from cia_cli.base.progress import Step, relaying_to
from cia_cli.core.cache import Cache
from cia_cli.models.architecture import build, choose_architecture
from cia_cli.schema.profile import TrainingOptions
from cia_cli.signals import outputs
from cia_cli.training.shadows import Recipe, ShadowTrainer
from tests.samples import CPU, QUICK, flags, random_records

SHAPE = (1, 6, 6)
RECIPE = Recipe(TrainingOptions(batch_size=10), epochs=100, size=40, loss=0.3)


@pytest.fixture
def events():
    return []


@pytest.fixture
def trainer(tmp_path, events):
    architecture = choose_architecture("mlp", SHAPE, 4)
    pool, cache = random_records(100, SHAPE), Cache(tmp_path / "cache")
    with relaying_to(events.append):
        yield ShadowTrainer(architecture, RECIPE, pool, 2, 0, CPU, cache)


def trained(events):
    return sum(isinstance(e, Step) and "Training" in e.task and e.done > 0 for e in events)


def models(trainer):
    return [digest(shadow.model) for shadow in trainer]


def test_shadows_fit_their_members_as_the_target_does_and_no_others(trainer):
    for shadow in trainer:
        network = build(trainer.architecture, shadow.model, CPU)
        losses = outputs.losses(outputs.logits(network, trainer.pool, CPU), trainer.pool.labels)
        assert len(shadow.members) == 40
        assert sorted([*shadow.members, *shadow.non_members]) == list(range(100))
        assert 0.25 < losses[shadow.members].mean() <= 0.3
        assert losses[shadow.non_members].mean() > 1


def test_shadows_are_trained_once_and_a_larger_count_adds_to_them(trainer, events):
    first = models(trainer)
    assert (len(set(first)), trained(events)) == (2, 2)
    assert models(replace(trainer, count=3))[:2] == first
    assert trained(events) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"pool": random_records(100, SHAPE, seed=1)},
        {"architecture": choose_architecture("mlp", SHAPE, 5)},
        {"recipe": replace(RECIPE, loss=0.6)},
        {"recipe": replace(RECIPE, size=30)},
        {"recipe": replace(RECIPE, epochs=2)},
        {"recipe": replace(RECIPE, options=TrainingOptions(batch_size=20))},
    ],
)
def test_cached_shadows_are_not_reused_for_other_data_or_options(trainer, change):
    trainer = replace(trainer, count=1)
    assert models(trainer) != models(replace(trainer, **change))


def test_small_pool_shrinks_the_shadows(trainer):
    (shadow,) = replace(trainer, count=1, pool=trainer.pool[torch.arange(30)])
    assert (len(shadow.members), len(shadow.non_members)) == (27, 3)


def test_shrunken_shadows_are_named_with_the_figures(cia, data):
    cia.ok("fl", "train", "--data", data, *flags(QUICK), "--set", "split.members=0.7")
    few = flags({"shadows.count": 1, "membership.prediction.steps": 1})
    assert "weakens" in cia.json("attack", "mia", "--method", "prediction", *few)["warnings"][-1]
    assert "weakens" not in cia.ok("attack", "mia", "--method", "loss").output
