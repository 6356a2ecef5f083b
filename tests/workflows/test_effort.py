import re
from pathlib import Path

import pytest

from cia_cli import audit
from cia_cli.base.progress import Note
from cia_cli.kinds.audit import effort
from cia_cli.schema.documents.audit import AuditDocument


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
    def notes(seconds):
        events = []
        monkeypatch.setattr(effort, "_seconds_a_record", lambda case: seconds)
        audit(run, only="lira,fedmia", settings={"shadows.count": 2}, progress=events.append)
        assert not any(isinstance(event, Note) for event in events[1:])
        return [event.text for event in events if isinstance(event, Note)]

    (first,), (cached,) = notes(0.5), notes(0.5)
    minutes = [re.search(r"up to (\d+) (s|min)", each).groups() for each in (first, cached)]
    assert int(minutes[0][0]) > int(minutes[1][0])
    assert notes(1e-4) == []
