"""Scores guesses at a record by a membership attack. The true one tends to score highest."""

from collections.abc import Mapping
from typing import get_args

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.core.records import Records
from cia_cli.data.variants import Variants
from cia_cli.kinds.base import BUILT_IN
from cia_cli.kinds.membership import quick_attacks
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.runner import checked

Attackers = Mapping[ViewName, MembershipAttack]
"""Each adversary's attack, the widest view last."""


def attackers_of(case: RunCase, method: str | None) -> Attackers:
    """The one of that name, or else the usual one for each view that the run allows."""
    if method:
        spec = installed().find(MembershipAttack, method)
        if spec.kind != "membership":
            raise NotApplicableError(f"{method} cannot score guesses.", "Leave out --method.")
        BUILT_IN["membership"].require(case.seen_by(spec), spec)
        return {spec.view: spec}
    possible = (view for view in get_args(ViewName) if case.obstacle(view) is None)
    return {view: spec for view in possible for spec in quick_attacks(case, view)[:1]}


def scored(case: RunCase, spec: MembershipAttack, guesses: Records) -> Floats:
    """The attack gets them in content order, which does not tell the true ones."""
    _, firsts, places = np.unique(guesses.hashes, return_index=True, return_inverse=True)
    scores = checked(spec, case.attack(spec, guesses[firsts]), (len(firsts),))
    return np.asarray(scores[places])


def by_value(case: RunCase, spec: MembershipAttack, variants: Variants, rows: Ints) -> Floats:
    """Rows x values."""
    return scored(case, spec, variants.every(rows)).reshape(-1, len(rows)).T
