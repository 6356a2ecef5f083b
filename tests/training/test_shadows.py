from dataclasses import replace

import pytest
import torch

from cia_cli import train
from cia_cli.base.hashing import derive_seed, digest
from cia_cli.base.progress import Step, relaying_to, silent
from cia_cli.core.cache import Cache
from cia_cli.core.weights import size_in_bytes
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.plugin import MembershipAttack
from cia_cli.schema.profile import TrainingOptions
from cia_cli.schema.registry import installed
from cia_cli.signals import outputs
from cia_cli.sources.opening import open_case
from cia_cli.tasks.plain import Classification
from cia_cli.training import shadows
from cia_cli.training.recipe import Recipe
from cia_cli.training.shadows import Imitation, ShadowTrainer
from tests.samples import CPU, QUICK, flags, random_records

SHAPE = (1, 6, 6)
LIKE = Imitation(Recipe(TrainingOptions(batch_size=10)), epochs=100, size=40, loss=0.3)


@pytest.fixture
def events():
    return []


@pytest.fixture
def trainer(tmp_path, events):
    architecture = choose_architecture("mlp", SHAPE, 4)
    pool, cache = random_records(100, SHAPE), Cache(tmp_path / "cache")
    with relaying_to(events.append):
        yield ShadowTrainer(architecture, LIKE, pool, 2, 0, CPU, cache)


def trained(events):
    return sum(isinstance(e, Step) and "Training" in e.task and e.done > 0 for e in events)


def models(trainer):
    return [digest(shadow.model) for shadow in trainer]


def test_shadows_fit_their_members_as_the_target_does_and_no_others(trainer):
    for shadow in trainer:
        network = build(trainer.architecture, shadow.model, CPU)
        losses = Classification().precise_losses(
            outputs.logits(network, trainer.pool, CPU), trainer.pool.labels
        )
        assert len(shadow.members) == 40
        assert sorted([*shadow.members, *shadow.non_members]) == list(range(100))
        assert 0.25 < losses[shadow.members].mean() <= 0.3
        assert losses[shadow.non_members].mean() > 1


def test_shadows_are_trained_once_and_a_larger_count_adds_to_them(trainer, events):
    first = models(trainer)
    assert (len(set(first)), trained(events)) == (2, 2)
    assert models(replace(trainer, count=3))[:2] == first
    assert trained(events) == 3


def test_shadows_that_the_cache_has_no_room_for_are_still_trained_once(trainer, events):
    trainer = replace(trainer, cache=Cache(trainer.cache.folder, 0))
    assert trainer.lacking() == [0, 1]
    assert models(trainer) == models(replace(trainer))
    assert (trained(events), trainer.lacking()) == (2, [])
    assert not any(trainer.cache.folder.iterdir())


def test_what_is_frozen_is_not_stored_with_each_shadow(trainer):
    architecture = trainer.architecture.model_copy(update={"train_only": ("output",)})
    start = initial_weights(architecture, 5, CPU)
    frozen = {name: tensor for name, tensor in start.items() if not name.startswith("output")}
    like = replace(LIKE, frozen=frozen, epochs=1)
    (shadow,) = replace(trainer, architecture=architecture, imitation=like, count=1)
    assert shadow.model.keys() == start.keys()
    assert all(torch.equal(shadow.model[name], frozen[name]) for name in frozen)
    (file,) = trainer.cache.folder.iterdir()
    assert file.stat().st_size < size_in_bytes(start) / 20


def test_no_more_shadows_are_begun_at_once_than_the_budget_holds(trainer, monkeypatch):
    trainer, drawn = replace(trainer, count=4, imitation=replace(LIKE, epochs=1)), []
    expected = models(trainer)

    def train_many(architecture, jobs, runtime, real=shadows.train_many):
        drawn.append(len(jobs := list(jobs)))
        return real(architecture, jobs, runtime)

    size = size_in_bytes(initial_weights(trainer.architecture, 0, CPU))
    monkeypatch.setattr(shadows, "train_many", train_many)
    monkeypatch.setattr(type(CPU), "room_to_go_on", 13 * size)
    assert models(replace(trainer, cache=Cache(trainer.cache.folder / "other"))) == expected
    assert drawn == [2, 2]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"pool": random_records(100, SHAPE, seed=1)},
        {"architecture": choose_architecture("mlp", SHAPE, 5)},
        {"imitation": replace(LIKE, loss=0.6)},
        {"imitation": replace(LIKE, size=30)},
        {"imitation": replace(LIKE, epochs=2)},
        {"imitation": replace(LIKE, recipe=Recipe(TrainingOptions(batch_size=20)))},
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


@pytest.fixture
def shadow_of(data):
    """The first shadow model of a new run with those settings, and that run's case."""

    def first(**settings):
        named = {key.replace("__", "."): value for key, value in settings.items()}
        run = train(settings=QUICK | {"data.source": str(data), "shadows.count": 1} | named).run
        case = open_case(run, None, None, silent)
        (shadow,) = case.grants(installed().find(MembershipAttack, "lira")).shadows
        return shadow.model, case

    return first


def test_shadows_stop_at_a_loss_that_no_evaluated_record_went_into(shadow_of):
    _, case = shadow_of()
    network = build(case.architecture, case.rounds[-1].result(), CPU)
    known = outputs.mean_loss(network, case.records("fit", member=True), CPU)
    like = case.grants(installed().find(MembershipAttack, "lira")).shadows.imitation
    assert like.loss == pytest.approx(known) != pytest.approx(case.final.loss)


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
def test_shadows_send_their_updates_through_the_defences(shadow_of, protocol, monkeypatch):
    monkeypatch.delitem(QUICK, "training.local_epochs")
    shadow, case = shadow_of(**{"defence.top-k": {"keep": 0.001}}, federation__protocol=protocol)
    start = initial_weights(case.architecture, derive_seed(0, "shadow", 0), CPU)
    moved = (shadow["dense2.weight"] - start["dense2.weight"]).abs() > 1e-6
    # Three clients in three rounds each send a thousandth of the weights.
    assert moved.float().mean() < 9 * 0.0015
    assert not torch.allclose(shadow["output.weight"], start["output.weight"], atol=1e-5)


def test_shadows_train_with_the_clients_noise_decay_and_frozen_parts(shadow_of):
    plain, _ = shadow_of()
    noisy, _ = shadow_of(
        **{"defence.dp-sgd": {"noise": 100, "clip": 1}}, training__learning_rate=0.03
    )
    decayed, _ = shadow_of(**{"defence.weight-decay": {"strength": 5}})
    sizes = [float(each["dense2.weight"].norm()) for each in (decayed, plain, noisy)]
    assert sizes[0] < 0.9 * sizes[1] < 0.8 * sizes[2]
    head_only, case = shadow_of(training__train_only="output")
    assert torch.equal(head_only["dense2.weight"], case.rounds[0].start()["dense2.weight"])
