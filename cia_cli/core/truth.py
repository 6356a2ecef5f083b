"""Who holds each record, and the one role that the record has in an audit."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cia_cli.base.arrays import Flags, Ints

Role = Literal[
    "fit", "select", "calibrate", "evaluate", "unused", "unknown", "own", "planted", "withheld"
]
"""`own` is what a participant would be scored on, did it not hold it itself. The last two
are canaries, by their coin."""
CANARIES: tuple[Role, ...] = ("planted", "withheld")
NOBODY = -1


@dataclass(frozen=True, eq=False)
class Truth:
    """One entry for each row of the data set. Attacks never get hold of it."""

    clients: tuple[str, ...]
    owner: Ints
    """An index into `clients`, or NOBODY for a non-member. One past the end: not known."""
    role: NDArray[np.str_]

    @property
    def member(self) -> Flags:
        return self.owner > NOBODY

    @property
    def owners_known(self) -> bool:
        return bool(self.owner.max() < len(self.clients))

    def rows(self, *roles: Role, member: bool | None = None) -> Ints:
        chosen = np.isin(self.role, roles)
        return np.flatnonzero(chosen if member is None else chosen & (self.member == member))
