"""The scoring that the processes of a launch share. test_launch.py starts real ones."""

import cloudpickle
import numpy as np

from cia_cli.core.cache import Cache
from cia_cli.core.stream import Round, held
from cia_cli.models.architecture import choose_architecture, initial_weights
from cia_cli.signals import sharing
from cia_cli.signals.cached import Signals
from cia_cli.signals.matching import Matching
from tests.samples import CPU, random_records


def test_each_process_scores_a_part_and_the_whole_is_the_same(tmp_path, monkeypatch):
    architecture, parts = choose_architecture("narrow", (6,), 4), []
    start, end = (initial_weights(architecture, seed, CPU) for seed in (0, 1))
    round, records = Round(1, held(start), held(end), (), ()), random_records(90, (1, 2, 3))
    how = Matching(own=random_records(50, (1, 2, 3), seed=1), tensors=("dense2.weight",))

    def signals(name):
        each = Signals(architecture, CPU, Cache(tmp_path / name))
        matches, _ = each.matches(round, [round.result], records, how)
        return each.logits(end, records), each.cosines(start, [round.result], records), matches

    def share(work, items, runtime):
        for item in items:
            parts.append(len(item))
            theirs, given = cloudpickle.loads(cloudpickle.dumps((work, item)))
            yield theirs(given, runtime)
            sharing._in_use.clear()  # The other processes lack the first one's scorer.

    alone = signals("alone")
    monkeypatch.setattr(sharing.team, "size", lambda: 3)
    monkeypatch.setattr(sharing.team, "share", share)
    for found, expected in zip(signals("shared"), alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std())
    assert parts == parts[:3] * 3
    assert (sum(parts[:3]), min(parts) > 15) == (90, True)
