"""How small a limit so many records can pass: the table of docs/limits.md.

    python -m benchmarks.records_needed

Nothing is trained. The records are dealt to an audit's roles, and the scores are drawn from normal
distributions. Each cell is the limit that one attack's interval stays within 99 times in 100.
"""

import math

from benchmarks.tables import print_table
from cia_cli.data.split import MEMBER_ROLES, NON_MEMBER_ROLES
from cia_cli.stats import resolution
from cia_cli.stats.thresholds import calibration_needed

# A gate passes only if each of about ten attacks does, so an audit passes about 9 times in 10.
ODDS = 0.99
RATE = 0.01
FAINT_AUC = 0.55
SIZES = [(300, 300), (300, 1000), (1000, 1000), (1000, 3000), (3000, 3000), (10_000, 10_000)]
COLUMNS = [
    *("Members", "Non-members", "`tpr`, no leak", "`tpr`, faint leak"),
    *("`auc`, no leak", "`auc`, faint leak"),
]


def lowest_limits(members: int, non_members: int) -> list[str]:
    scored = round(members * MEMBER_ROLES["evaluate"])
    others, calibration = (
        round(non_members * NON_MEMBER_ROLES[role]) for role in ("evaluate", "calibrate")
    )
    assert calibration >= calibration_needed(RATE)
    distances = (0, resolution.distance_of_auc(FAINT_AUC))
    ends = [resolution.tpr_upper_end(scored, calibration, RATE, each, ODDS) for each in distances]
    ends += [resolution.auc_upper_end(scored, others, each, ODDS) for each in distances]
    return [f"{math.ceil(100 * each) / 100:.2f}" for each in ends]


def rows() -> list[list[object]]:
    return [[*(f"{count:,}" for count in size), *lowest_limits(*size)] for size in SIZES]


if __name__ == "__main__":
    print_table(COLUMNS, rows())
