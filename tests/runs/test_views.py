import csv
import gc
import types
from pathlib import Path

import pytest

from cia_cli import CiaError, attack_mia, train
from cia_cli.core.stream import Round, Update
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.evaluation.case import Target
from cia_cli.plugin import MembershipAttack
from cia_cli.runs.reader import Run
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import Profile
from cia_cli.threat.views import fully_stored_rounds, view_of
from tests.samples import QUICK

SEED = 918_273_645


@pytest.fixture
def spy(install, data):
    """Runs an attack with those spec fields, and returns what it was handed."""
    train(settings=QUICK | {"data.source": str(data), "seed": SEED})

    def attack(**fields):
        handed = []

        def code(context, candidates, options):
            handed.extend([context, candidates])
            return candidates.inputs[:, 0].numpy()

        install(
            MembershipAttack(name="spy", version="1", summary="", paper="", code=code, **fields)
        )
        attack_mia("spy")
        return handed

    return attack


def reachable(root):
    """Everything that `root` refers to, short of the code of modules and classes."""
    seen, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType):
            seen[id(item)] = item
            is_function = isinstance(item, types.FunctionType)
            waiting += (item.__closure__ or ()) if is_function else gc.get_referents(item)
    return list(seen.values())


def rows_of(records):
    return {row.numpy().tobytes() for row in records.stored}


def test_no_object_handed_to_an_attack_refers_to_the_truth_or_the_seed(spy):
    handed = spy(view="server", grants=("own_records", "known_members", "training_recipe"))
    items = reachable(handed)
    assert any(isinstance(item, Update) for item in items)
    assert not [
        x for x in items if isinstance(x, Truth | Run | Target | Dataset | Profile | Manifest)
    ]
    assert SEED not in [item for item in items if isinstance(item, int)]


def test_side_data_and_candidates_are_disjoint(spy):
    context, candidates = spy(grants=("own_records", "known_members"))
    groups = [rows_of(each) for each in (candidates, context.own_records, context.known_members)]
    assert all(groups)
    assert len(set.union(*groups)) == sum(map(len, groups))


def test_what_was_not_declared_is_withheld(spy):
    context, _ = spy()
    assert not any(isinstance(item, Round) for item in reachable(context))
    for name in ("own_records", "known_members"):
        with pytest.raises(CiaError, match="not granted"):
            getattr(context, name)
    with pytest.raises(CiaError, match="not granted"):
        context.shadows()
    with pytest.raises(CiaError, match="only the final model"):
        _ = context.view.rounds


def test_aggregate_view_has_participants_and_no_updates(run):
    view = view_of(Run.open(run).rounds(), "aggregate")
    assert view.clients == ("0", "1", "2")
    assert not any(isinstance(item, Update) for item in reachable(view))


def test_a_round_is_fully_stored_once_every_clients_latest_update_is():
    def round(number, participants, kept):
        return Round(
            number, dict, dict, tuple(participants), tuple(Update(c, 1, dict) for c in kept)
        )

    rounds = (round(1, "ab", "b"), round(2, "c", "c"), round(3, "a", "a"), round(4, "c", "c"))
    assert fully_stored_rounds(rounds) == [3, 4]


def test_a_participant_sees_its_own_part_and_is_not_scored_on_it(spy):
    context, candidates = spy(view="participant")
    assert {item.client for item in reachable(context) if isinstance(item, Update)} == {"0"}
    assert context.view.clients == ("0",)
    assert len(context.view.own_data) == context.view.rounds[0].updates[0].count
    assert not rows_of(context.view.own_data) & rows_of(candidates)


def test_the_participant_is_chosen_by_name(cia, run):
    command = ["attack", "mia", "--method", "trajectory-participant", "--run", run]
    cia.ok(*command, "--set", "attack.participant=2", "--scores", "scores.csv")
    with Path("scores.csv").open() as file:
        assert {row["owner"] for row in csv.DictReader(file)} == {"", "0", "1"}
    assert "Unknown client '7'" in cia.refusal(*command, "--set", "attack.participant=7")
