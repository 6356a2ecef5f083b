"""Walks every object that each kind of plugin is handed."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import cia_cli
from cia_cli import t2i
from cia_cli.core.stream import Update
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.diffusion.pictures import Picture
from cia_cli.federation.plan import Plan
from cia_cli.federation.scenario import Scenario
from cia_cli.plugin import (
    ChainAttack,
    Defence,
    EmbeddingAttack,
    MembershipAttack,
    PropertyAttack,
    ReconstructionAttack,
    SourceAttack,
    T2IAttack,
)
from cia_cli.runs.reader import Run
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import Profile
from cia_cli.schema.registry import installed
from cia_cli.sources.case import Case
from cia_cli.sources.opening import open_case
from tests.diffusion import small
from tests.samples import QUICK
from tests.threat.walk import reachable

SEED = 918_273_645
KNOW_THE_TRUTH = (Truth, Case, Run, Plan, Scenario, Dataset, Profile, Manifest, Picture)
GRANTS = ("own_records", "known_members", "training_recipe")
EXAMPLES = Path(__file__).parents[2] / "examples"


def leaks(handed):
    assert handed
    items = reachable(handed)
    seeds = [item for item in items if type(item) is int and item == SEED]
    return [type(item) for item in items if isinstance(item, KNOW_THE_TRUTH)] + seeds


@pytest.fixture
def handed():
    return []


@pytest.fixture
def spy(install, handed):
    """Installs a built-in plugin again as `spy`, noting whatever its code and its observer get."""

    def noting(function):
        def noted(*given):
            handed.extend(given)
            result = function(*given)
            for method in ("observe", "prepare", "learner", "send"):
                if hasattr(result, method):
                    setattr(result, method, noting(getattr(result, method)))
            return result

        return noted

    def on(kind, name, **fields):
        spec = installed().find(kind, name)
        install(replace(spec, name="spy", code=noting(spec.load()), **fields))

    return on


@pytest.fixture
def seeded_run(data):
    return cia_cli.train(settings=QUICK | {"data.source": str(data), "seed": SEED}).run


@pytest.fixture
def nosy_listener(seeded_run):
    """A user's listener may hold anything."""
    case = open_case(seeded_run, None, None, print)
    return lambda event: case.truth


def test_the_walk_finds_a_truth_that_is_there(nosy_listener):
    assert Truth in leaks([nosy_listener])
    assert SEED in leaks([nosy_listener])


@pytest.mark.parametrize("view", ["model", "participant", "aggregate", "server"])
def test_membership_attacks(spy, handed, view, nosy_listener):
    spy(MembershipAttack, "loss", view=view, grants=GRANTS)
    cia_cli.attack_mia("spy", progress=nosy_listener)
    assert leaks(handed) == []


def test_source_attacks_and_chains(spy, handed, nosy_listener):
    spy(SourceAttack, "loss", grants=GRANTS)
    spy(ChainAttack, "sequential")
    cia_cli.attack_chain("loss", "spy", method="spy", progress=nosy_listener)
    assert {type(item).__name__ for item in handed} >= {"AttackContext", "ChainEvidence"}
    assert leaks(handed) == []


@pytest.mark.parametrize("stored", [False, True], ids=["while training", "replayed"])
@pytest.mark.parametrize(
    ("kind", "name", "attack"),
    [
        (EmbeddingAttack, "embedding-words", "attack_embedding"),
        (PropertyAttack, "property-classifier", "attack_property"),
    ],
)
def test_observers(spy, handed, kind, name, attack, stored):
    spy(kind, name)
    settings = {"seed": SEED, "federation.rounds": 8, "defence.client-noise": {"noise": 1e-6}}
    given = (
        {"run": cia_cli.train(kind.kind, settings=settings).run}
        if stored
        else {"settings": settings}
    )
    getattr(cia_cli, attack)("spy", **given)
    assert "Observation" in {type(item).__name__ for item in handed}
    assert leaks(handed) == []
    assert not any(isinstance(item, Update) for item in reachable(handed))


def test_a_participant_cannot_reach_the_others_gradients(spy, handed, data):
    spy(MembershipAttack, "loss", view="participant")
    settings = {"data.source": str(data), "federation.protocol": "sgd", "federation.rounds": 3}
    cia_cli.attack_mia("spy", run=cia_cli.train(settings=settings).run)
    assert {item.client for item in reachable(handed) if isinstance(item, Update)} == {"0"}


@pytest.mark.parametrize("name", ["inversion", "malicious-server"])
def test_reconstruction_attacks(spy, handed, name, nosy_listener):
    spy(ReconstructionAttack, name)
    brief = {"reconstruction.spy.iterations": 1} if name == "inversion" else {}
    cia_cli.attack_reconstruct("spy", settings=brief, progress=nosy_listener)
    assert leaks(handed) == []
    assert not any(isinstance(item, Update) for item in reachable(handed))


def test_the_search_for_a_hidden_value_does_not_show_the_true_one(spy, handed, nosy_listener):
    spy(MembershipAttack, "loss")
    cia_cli.attack_attribute("label", method="spy", progress=nosy_listener)
    assert leaks(handed) == []
    assert handed[1].hashes.tolist() == sorted(handed[1].hashes.tolist())
    assert len(set(handed[1].labels.bincount().tolist())) == 1


def test_defences(spy, handed, data):
    spy(Defence, "top-k")
    settings = {"data.source": str(data), "seed": SEED, "defence.spy": {}, "runtime.workers": 0}
    cia_cli.train(settings=QUICK | settings)
    assert any(isinstance(item, torch.nn.Module) for item in handed)
    assert leaks(handed) == []


def test_a_kind_that_a_plugin_brought(spy, handed, cia, nosy_listener):
    assert cia_cli.load_plugin(EXAMPLES / "label_inference.py") == []
    try:
        spy(installed().kinds[0].spec, "highest-output")
        cia_cli.attack_custom("spy", progress=nosy_listener)
    finally:
        cia.ok("runs")  # A command forgets the plugin files of the one before.
    assert leaks(handed) == []
    assert not handed[1].labels.any()


def test_text_to_image_attacks(spy, handed):
    spy(T2IAttack, "loss")
    inside, outside = (
        small.write_pictures("insiders", 2),
        small.write_pictures("outsiders", 2, seed=1),
    )
    t2i.evaluate(inside, outside, model=small.model(), methods=["spy"])
    assert leaks(handed) == []
    names = [str(item) for item in reachable(handed) if isinstance(item, str | Path)]
    assert not [name for name in names if "siders" in name or name == "000.png"]
