import csv
from pathlib import Path

import pytest
import torch

from cia_cli import CiaError, attack_mia, train
from cia_cli.base.progress import silent
from cia_cli.core.stream import Round, Update
from cia_cli.kinds.streaming import observed
from cia_cli.plugin import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.threat.views import fully_stored_rounds
from tests.samples import QUICK
from tests.threat.walk import reachable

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


def rows_of(records):
    return {row.numpy().tobytes() for row in records.stored}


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
    view = open_case(run, None, None, silent).view("aggregate", 3)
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


def test_a_participant_knows_the_same_of_a_stored_round_as_of_one_that_it_observes(run):
    case = open_case(run, None, None, silent)
    for seen, whole in zip(case.view("participant", 3).rounds, case.rounds, strict=True):
        start, own = seen.start(), seen.updates[0].load()
        observation = observed(case, whole, None)
        assert observation.others == seen.others == 2
        assert seen.share == seen.updates[0].count / sum(each.count for each in whole.updates)
        for name, tensor in seen.result().items():
            theirs = tensor - start[name] - seen.share * (own[name] - start[name])
            assert torch.equal(observation.change(name), theirs)
