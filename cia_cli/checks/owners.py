"""Do the members' records match the updates of the clients that they are said to belong to?"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from cia_cli.base.errors import listed
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.membership import rates_for
from cia_cli.schema.documents.audit import RATES, Problem
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import TAIL, proportion, share
from cia_cli.stats.thresholds import Threshold

_ADVICE = "Check --client-column or --site against the names that the recording has."
_CLEARLY, _MOSTLY, _FOUND = 0.2, 0.7, 0.2


def misnamed_clients(case: RunCase) -> Iterator[Problem]:
    """Members of a client that the run does not know are left out, and may be another's."""
    if not (case.profile.records.members and case.dataset.sites and case.truth.owners_known):
        return
    named, known = set(case.dataset.sites[: case.dataset.train_size]), set(case.truth.clients)
    if named - known and known - named:
        strangers, missing = listed(sorted(named - known)), listed(sorted(known - named))
        cause = f"the members of {strangers} are left out, while {missing} has none"
        yield Problem(cause=cause, advice=_ADVICE)


def mixed_up_clients(server: Assessment) -> Iterator[Problem]:
    case, clients = server.case, server.case.truth.clients
    rows, outsiders = case.rows("evaluate", "select", member=True), case.rows("calibrate")
    owner = case.truth.owner[rows]
    for attack, place in product(server.sources, np.unique(owner)):
        guess, by_chance = (
            attack.answer[r].argmax(axis=1) for r in (rows[owner == place], outsiders)
        )
        if (other := int(np.bincount(guess).argmax())) == place:
            continue
        # An attack may favour one client for every record, so outsiders show what is usual.
        theirs, own, usual = (
            proportion(int(hits.sum()), len(hits), TAIL / len(clients))
            for hits in (guess == other, guess == place, by_chance == other)
        )
        if theirs.low > max(own.high, usual.high + _CLEARLY, 0.5):
            cause = f"the records of {clients[place]} match the updates of {clients[other]}"
            yield Problem(cause=cause, advice=_ADVICE)
            return
    # An attack that finds a record in one client's updates also knows which client that was.
    rates = rates_for(case)
    for attack in server.membership:
        source = next((each for each in server.sources if each.spec.name == attack.spec.name), None)
        if source is None or attack.spec.view != "server" or rates[0] > RATES[0]:
            continue
        found = Threshold.calibrated(attack.answer[outsiders], rates[0]).flag(attack.answer[rows])
        right = share((source.answer[rows].argmax(axis=1) == owner)[found])
        if right and found.mean() > _FOUND and right.high < _MOSTLY:
            cause = f"{1 - right.value:.0%} of the members found are in another client's updates"
            yield Problem(cause=cause, advice=_ADVICE)
            return
