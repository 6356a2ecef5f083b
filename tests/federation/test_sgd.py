import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cia_cli import attack_sia, train
from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.models.architecture import build
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.plain import Classification
from tests.samples import CPU, flags, snapshot

SGD = {"federation.protocol": "sgd", "federation.clients": 3, "federation.rounds": 12}


def plan_of(name, settings):
    profile = load_profile(name, {"model.name": "mlp"} | settings)
    return Plan.draw(profile, load_dataset(profile, Classification()))


def test_it_equals_torchs_sgd_on_the_sum_of_the_batches_losses():
    plan = plan_of("digits", SGD)
    model = build(plan.architecture, plan.start, CPU)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for round in plan.federation().rounds(plan.start):
        optimiser.zero_grad()
        for client in round.participants:
            batch = plan.dataset.records[plan.rows(round.number, client)]
            nn.functional.cross_entropy(model(batch.inputs), batch.labels).backward()
        optimiser.step()
        sent = sum(update.load()["output.weight"] for update in round.updates)
        torch.testing.assert_close(sent, model.output.weight.grad, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(round.result(), model.state_dict(), rtol=1e-3, atol=1e-5)
    assert {update.kind for update in round.updates} == {"gradient"}


def test_records_that_no_batch_holds_are_not_members():
    plan = plan_of("digits", SGD | {"federation.rounds": 2})
    drawn = np.concatenate([plan.rows(n, client) for n in (1, 2) for client in "012"])
    assert sorted(drawn) == np.flatnonzero(plan.truth.member).tolist()
    assert len(drawn) == 2 * 3 * 32 < plan.dealt.member.sum()


@pytest.mark.parametrize("profile", [["digits"], ["property", "--set", "scenario.active=0.5"]])
def test_run_stores_a_few_rounds_and_resumes_from_them(cia, profile):
    few = flags(SGD | {"storage.keep_rounds": 3, "model.name": "mlp"})
    cia.ok("fl", "train", "--profile", *profile, *few, "--out", "run")
    assert [each.name for each in sorted(Path("run/rounds").iterdir())] == ["0004", "0008", "0012"]
    assert json.loads(Path("run/rounds/0008/round.json").read_text())["previous"] == 4
    whole = snapshot(Path("run"))
    Path("run/rounds/0008/round.json").unlink()
    assert "0008/round.json is missing" in cia.refusal("attack", "sia", "--run", "run")
    shutil.rmtree("run/rounds/0012")
    cia.ok("fl", "train", "--resume", "--out", "run")
    assert snapshot(Path("run")) == whole


def test_attacks_on_updates_work_on_gradients(memorised_run):
    settings = SGD | {"data.source": str(memorised_run.parent / "data.parquet")}
    settings |= {"split.members": 90, "federation.partition": "iid", "federation.rounds": 4}
    assert attack_sia("trajectory", run=train(settings=settings).run).sia.accuracy.low > 0.8


@pytest.mark.parametrize("clients", [2, 30])
def test_only_the_attacker_and_the_target_hold_the_property(clients):
    plan = plan_of("property", {"federation.clients": clients, "scenario.fraction": 0.25})
    scenario, flags = plan.scenario, plan.dataset.has_property
    assert [flags[rows].any() for rows in plan.holdings.values()][:3] == [True, True, False][
        :clients
    ]
    assert not set(plan.holdings["0"]) & set(plan.holdings["1"])
    counts = [flags[plan.rows(number, "1")].sum() for number in range(1, 201)]
    assert counts == [8 * scenario.present(number) for number in range(1, 201)]
    assert 80 < np.count_nonzero(counts) < 120
    assert sum(flags[rows].sum() for rows in list(plan.holdings.values())[2:]) == 0
