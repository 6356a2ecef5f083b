"""Each adversary gets all that it holds, and no gate passes on less."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import cia_cli
from cia_cli.checks.marks import Marks
from cia_cli.plugin import MembershipAttack
from cia_cli.schema.registry import installed
from cia_cli.sources.opening import open_case
from tests.handover import sources
from tests.handover.recordings import MEMBERS, NAMES, Loop, changing, dense, written
from tests.samples import QUICK

LAX = {"server.tpr": 1}
LOPSIDED = Loop(owners=np.repeat([0, 1, 2], [40, 40, 520]), rounds=2)


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    return LOPSIDED.record(tmp_path_factory.mktemp("lopsided") / "run")


@pytest.fixture(scope="module")
def rounds():
    return Loop().play()


def why_open(audit, adversary, name):
    return " ".join(each.cause for each in audit.unmet(adversary, name))


def test_every_client_is_tried_as_the_participant(lopsided):
    how = {"limits": {"participant.tpr": 0.5}, "only": "trajectory-participant"}
    first = LOPSIDED.audit(lopsided, **how, settings={"attack.participant": "Ash"})
    assert first.gate[0].outcome == "not judged"
    assert "1 of the 3 clients" in why_open(first, "participant", "view")
    every = LOPSIDED.audit(lopsided, **how)
    assert (every.gate[0].outcome, every.participant) == ("above", "Cedar")
    assert sorted(every.adversary("participant").participants) == ["Ash", "Birch", "Cedar"]


def test_of_many_clients_the_largest_and_the_smallest_are_tried(data):
    settings = QUICK | {"data.source": str(data), "federation.clients": 7, "federation.rounds": 1}
    case = open_case(cia_cli.train(settings=settings).run, None, None, print)
    sizes = np.bincount(case.truth.owner[case.truth.member])
    tried = [sizes[case.truth.clients.index(each)] for each in case.participants]
    assert (len(tried) <= 3, max(tried), min(tried)) == (True, sizes.max(), sizes.min())


def test_members_of_one_site_say_nothing_of_the_others(lopsided):
    given = {"data": [each[80:] for each in LOPSIDED.data], "clients": ["Cedar"] * 520}
    audit = LOPSIDED.audit(lopsided, LAX, **given)
    assert "none of the members is from Ash, Birch" in audit.gate[0].reason
    given["settings"] = {"records.site": "Cedar"}
    assert LOPSIDED.audit(lopsided, LAX, **given).gate[0].outcome == "within"
    sites = LOPSIDED.audit(lopsided, {"server.site-tpr": 1}, **given)
    assert sites.gate[0].outcome == "not judged"


def test_secure_aggregation_shows_the_mean_before_the_servers_optimiser():
    loop = Loop(server=lambda mean: 0.03 * mean / (mean.abs() + 1e-4), rounds=2)
    played, how = loop.play(), {"limits": {"aggregate.tpr": 1}, "only": "trajectory-aggregate"}
    means = [
        (start, sent, {name: sum(each[name] for each, _ in sent.values()) / 3 for name in start})
        for start, sent, _ in played
    ]
    real, plain = (loop.audit(written(r, n), **how) for n, r in (("a", played), ("b", means)))
    found = [each.adversary("aggregate").strongest.auc.value for each in (real, plain)]
    assert found[0] == pytest.approx(found[1], abs=0.005)
    assert (real.gate[0].outcome, found[0] > 0.8) == ("within", True)
    for name, clients in (("secure", NAMES[:3]), ("alone", [])):
        hidden = [(start, dict.fromkeys(clients, (None, 1)), end) for start, _, end in played]
        assert "lacks the mean" in loop.audit(written(hidden, name), **how).gate[0].reason
    as_asked = [(a, {"all": (b[2], 1)}, c) for (a, _, c), b in zip(played, means, strict=True)]
    mended = loop.audit(written(as_asked, "mended"), **how)
    assert mended.adversary("aggregate").strongest.auc.value == pytest.approx(found[0], abs=0.005)
    assert mended.gate[0].outcome == "within"


def test_a_start_that_was_trained_before_may_be_a_public_base(rounds):
    def tuned():
        return sources.fitted(dense, *(each[1200:] for each in Loop().data), epochs=20)

    for played, expected in ((rounds, False), (Loop(tuned, rounds=1).play(), True)):
        audit = Loop().audit(written(played, f"run-{expected}"), only="loss")
        assert ("weight-change" in why_open(audit, "model", "power")) == expected


@pytest.mark.parametrize(
    ("kept", "words"),
    [(slice(2, 3), "earlier rounds are missing"), (slice(0, 3, 2), "does not start from")],
)
def test_a_recording_that_lacks_rounds_passes_no_gate(rounds, kept, words):
    assert words in Loop().audit(written(rounds[kept]), LAX).gate[0].reason


def test_a_recording_past_its_budget_is_attacked_and_passes_no_gate_on_the_updates(rounds):
    budget = 9.5 * sum(each.nbytes for each in rounds[0][0].values()) / 1e9
    audit = Loop().audit(written(rounds, budget_gb=budget), LAX)
    assert ("stores 5 of the 9" in audit.gate[0].reason, audit.server.verdict) == (True, "leak")
    assert [bool(why_open(audit, n, "view")) for n in ("participant", "aggregate")] == [True, False]


def test_a_recording_that_lacks_a_client_passes_no_gate(rounds):
    two = [(start, {c: sent[c] for c in NAMES[:2]}, result) for start, sent, result in rounds]
    audit = Loop().audit(written(two), LAX)
    assert "holds more than its recorded updates" in why_open(audit, "server", "view")
    assert "Cedar are left out" in why_open(audit, "server", "view")


def test_a_recording_of_global_models_alone_gets_its_report(rounds):
    run, loop = written([(start, {}, result) for start, _, result in rounds]), Loop()
    given = sources.records(dense, *loop.data, MEMBERS)
    audit = cia_cli.audit(run, **given, only="trajectory-aggregate")
    assert (audit.verdict, audit.problems, audit.widest.name) == ("leak", [], "aggregate")


def test_noise_does_not_excuse_members_that_never_trained():
    loop = Loop(sent=changing(lambda change: change + 0.1 * torch.randn_like(change)))
    wrong, declared = [each[MEMBERS:] for each in loop.data], {"defence.client-noise": {}}
    audit = loop.audit(loop.record(), LAX, data=wrong, settings=declared)
    assert "the premise members is open" in audit.gate[0].reason


def test_marks_do_not_depend_on_the_order_of_a_files_tensors(rounds):
    """Dead units leave rows of zeros in a first layer, which in a last one look like top-k."""
    start, sent, result = rounds[0]
    alive = (torch.arange(160) % 2)[:, None]
    for update, _ in (sent := {c: (dict(u), n) for c, (u, n) in sent.items()}).values():
        update["0.weight"] = start["0.weight"] + alive * (update["0.weight"] - start["0.weight"])
    given = sources.records(dense, *Loop().data, MEMBERS)
    settings = {"model.name": given.pop("model")} | {f"records.{k}": v for k, v in given.items()}
    case = open_case(written([(start, sent, result)]), None, settings, print)
    for order in (1, -1):
        for update in case.rounds[0].updates:
            tensors = dict(sorted(update.load().items())[::order])
            object.__setattr__(update, "load", lambda tensors=tensors: tensors)
        assert Marks.of(case).certain == set()


def test_an_attack_that_is_not_seen_to_read_the_updates_covers_nothing(run, monkeypatch):
    plain = installed().find(MembershipAttack, "trajectory-plain")
    others = [spec for spec in installed().specs if not spec.name.startswith("trajectory")]
    monkeypatch.setattr(installed(), "specs", [*others, replace(plain, carries_gate=True)])
    audit = cia_cli.audit(run, only="trajectory-plain", fail_above={"server.auc": 1})
    assert (audit.server.coverage, audit.gate[0].outcome) == (None, "not judged")
    assert "read only 0%" in why_open(audit, "server", "power")


def test_a_check_that_crashes_passes_no_gate_and_spares_the_report(run, monkeypatch):
    monkeypatch.setattr(installed(), "checks", [lambda inspection: 1 / 0])
    audit = cia_cli.audit(run, only="trajectory", fail_above={"server.auc": 1})
    assert "ZeroDivisionError" in audit.gate[0].reason
    assert json.loads((run / "audit.json").read_text())["problems"]


def test_codes_for_missing_values_pass_no_simulation():
    inputs, labels = sources.blobs(400)
    inputs[::30, 0], inputs[:, 1] = 999_999, np.exp(2 * inputs[:, 1])
    source = sources.table(**sources.by_class(inputs, "x"), label=labels)
    audit = cia_cli.audit(settings=QUICK | {"data.source": source}, only="loss")
    assert "drown all others in 1 input(s)" in why_open(audit, "model", "power")
