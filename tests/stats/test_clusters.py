import numpy as np

from cia_cli.stats.intervals import auc, auc_by_group, share, share_by_group


def test_intervals_by_group_cover_where_those_by_record_do_not():
    """Each of 60 people has 8 records that are nearly alike."""
    rng, groups, covered = np.random.default_rng(0), np.repeat(np.arange(60), 8), []
    member = groups < 30
    for _ in range(200):
        scores = rng.normal(size=60)[groups] + 0.2 * rng.normal(size=480)
        by_record = auc(scores[member], scores[~member]), share(scores > 0)
        by_group = auc_by_group(scores, member, groups), share_by_group(scores > 0, groups)
        covered.append([each.low <= 0.5 <= each.high for each in (*by_record, *by_group)])
    rates = np.mean(covered, axis=0)
    assert rates[:2].max() < 0.7
    assert rates[2:].min() >= 0.92
