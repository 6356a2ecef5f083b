import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.counting import counted
from cia_cli import audit, train
from cia_cli.base.batching import OutOfMemoryError
from cia_cli.base.progress import Note
from cia_cli.base.runtime import Runtime
from cia_cli.kinds.audit import effort
from cia_cli.kinds.audit.selection import Attempts
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.signals.costs import Costs
from tests.samples import MEMORISING


def test_a_quick_audit_finds_the_leak_with_few_attacks_on_a_sample(cia, memorised_run, monkeypatch):
    monkeypatch.setitem(effort._SAMPLE, ("evaluate", True), 120)
    found = AuditDocument(**cia.json("audit", memorised_run, "--quick"))
    assert {trial.method for each in found.adversaries for trial in each.tried} == {
        *("loss", "outputs", "trajectory", "trajectory-aggregate", "trajectory-participant")
    }
    assert (found.server.counts.members, found.server.strongest.auc.low > 0.9) == (120, True)
    assert {each.reason for each in found.skipped} == {"left out by --quick"}
    assert found.caveats[0].code == "quick"
    assert "By round" not in Path(found.report).read_text("utf-8")


@pytest.mark.slow
def test_a_quick_audit_is_at_chance_on_records_that_never_trained(unseen_run):
    assert audit(unseen_run, quick=True).verdict == "no evidence"


@pytest.mark.slow
def test_the_time_is_stated_before_a_long_audit_and_counts_only_shadows_to_train(run, monkeypatch):
    timed = Costs.timed

    def notes(seconds):
        events = []
        slowed = {"forward": seconds / 3, "gradient": seconds}
        monkeypatch.setattr(Costs, "timed", lambda *given: replace(timed(*given), **slowed))
        audit(run, only="lira,fedmia", settings={"shadows.count": 2}, progress=events.append)
        assert not any(isinstance(event, Note) for event in events[1:])
        return [event.text for event in events if isinstance(event, Note)]

    (first,), (cached,) = notes(0.5), notes(0.5)
    minutes = [re.search(r"up to (\d+) (s|min)", each).groups() for each in (first, cached)]
    assert int(minutes[0][0]) > int(minutes[1][0])
    assert notes(1e-4) == []


@pytest.mark.slow
def test_attacks_adversaries_controls_and_plots_share_each_gradient(run):
    with counted() as passes:
        found = audit(run, skip="prediction,lira,rmia")
    assert len(found.server.breakdown.by_round) == 3
    assert {"fedmia", "trajectory-participant"} < {each.method for each in found.server.tried} | {
        each.method for each in found.adversary("participant").tried
    }
    assert 3 * found.server.counts.members < passes.made <= 1.1 * len(passes.distinct)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "is_spared"), [({}, True), ({"model.auc": 0.6}, True), ({"model.auc": 1}, False)]
)
def test_shadows_train_only_where_they_can_change_a_verdict(leaky, limits, is_spared, monkeypatch):
    monkeypatch.setattr(effort, "_LONG_TRAINING", 0)
    skip = "prediction,rmia,grad,trajectory,trajectory-plain,fedmia,trajectory-aggregate"
    found = audit(leaky, skip=f"{skip},trajectory-participant", fail_above=limits)
    assert ("lira" in {each.name for each in found.skipped if each.why == "cost"}) == is_spared
    assert ("lira" in {each.method for each in found.adversary("model").tried}) != is_spared
    assert found.severity == "critical"


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    """Its final model alone gives most members away, since there are many classes to guess."""
    folder, rng = tmp_path_factory.mktemp("leaky"), np.random.default_rng(0)
    np.savez(folder / "data.npz", x=rng.normal(size=(1500, 24)), y=rng.integers(40, size=1500))
    settings = MEMORISING | {"shadows.count": 2}
    settings |= {"split.members": 200, "federation.clients": 1, "federation.rounds": 1}
    settings |= {"training.local_epochs": 40, "data.source": str(folder / "data.npz")}
    return train(settings=settings, out=folder / "run").run


def test_an_audit_that_cannot_fit_one_record_is_refused_before_any_attack(run, monkeypatch):
    monkeypatch.setattr(Runtime, "room_to_go_on", property(lambda runtime: 500))
    monkeypatch.setattr(Attempts, "attempt_all", lambda attempts: pytest.fail("an attack ran"))
    with pytest.raises(OutOfMemoryError, match="One record needs more"):
        audit(run, quick=True)
