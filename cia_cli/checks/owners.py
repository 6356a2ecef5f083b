"""Do the members' records match the updates of the clients that they are said to belong to?"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from cia_cli.checks.base import Inspection, check
from cia_cli.kinds.membership import rates_for
from cia_cli.schema.documents.audit import RATES
from cia_cli.schema.documents.premises import Premise
from cia_cli.stats.intervals import TAIL, proportion, share
from cia_cli.stats.thresholds import Threshold

CHECK_THE_NAMES = "Check --client-column or --site against the names that the recording has."
# An attack that finds a fifth of the members names the client of well over 70% of those.
_FOUND, _MOSTLY, _CLEARLY = 0.2, 0.7, 0.2


@check()
def mixed_up_clients(inspection: Inspection) -> Iterator[Premise]:
    servers = [each for each in inspection.assessments if each.sources]
    if not (servers and inspection.case.profile.records.members):
        return
    server, case, clients = servers[0], inspection.case, inspection.case.truth.clients
    rows, outsiders = case.rows("evaluate", "select", member=True), case.rows("calibrate")
    owner = case.truth.owner[rows]
    # A narrow site's update may show less of its own records than a wider site's does.
    narrow = {u.client for round in case.rounds for u in round.updates if u.submodel}
    places = [place for place in np.unique(owner) if clients[place] not in narrow]
    for attack, place in product(server.sources, places):
        guess = attack.answer[rows[owner == place]].argmax(axis=1)
        by_chance = attack.answer[outsiders].argmax(axis=1)
        if (other := int(np.bincount(guess).argmax())) == place:
            continue
        # An attack may favour one client for every record, so outsiders show what is usual.
        theirs, own, usual = (
            proportion(int(hits.sum()), len(hits), TAIL / len(clients))
            for hits in (guess == other, guess == place, by_chance == other)
        )
        if theirs.low > max(own.high, usual.high + _CLEARLY, 0.5):
            cause = f"the records of {clients[place]} match the updates of {clients[other]}"
            yield Premise.of("members", "failed", cause, CHECK_THE_NAMES)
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
            yield Premise.of("members", "failed", cause, CHECK_THE_NAMES)
            return
