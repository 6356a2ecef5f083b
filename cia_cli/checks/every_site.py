"""Are there members from every client of the run, and is every member's client in the run?"""

from collections.abc import Iterator

from cia_cli.base.errors import listed
from cia_cli.checks.base import Inspection, check
from cia_cli.checks.owners import CHECK_THE_NAMES
from cia_cli.schema.documents.premises import Premise

# A random sample lacks a client of which it should have this many records once in 1,000 times.
_EXPECTED = 7
_FROM_ALL = "Give --members from every client, and name their clients with --client-column."


@check()
def every_site(inspection: Inspection) -> Iterator[Premise]:
    case, clients = inspection.case, inspection.case.truth.clients
    if not (case.profile.records.members and case.dataset.sites):
        return
    named, sizes = set(case.dataset.sites[: case.dataset.train_size]), case.sizes
    strangers, missing = sorted(named - {*clients}), sorted({*clients} - named)
    if strangers and case.truth.owners_known:
        cause = f"the members of {listed(strangers)} are left out"
        if missing:
            cause += f", while {listed(missing)} has none"
            yield Premise.of("members", "failed", cause, CHECK_THE_NAMES)
        elif case.run.manifest.recording:
            remedy = "If they took no part, remove their rows. Otherwise record their updates too."
            yield Premise.of("view", "open", f"{cause}, since no round has them", remedy)
    # Where the counts say nothing, each client is taken to be as large as the next.
    shares = {c: sizes[c] / (sum(sizes.values()) or 1) or 1 / len(clients) for c in missing}
    overlooked = [c for c in missing if shares[c] * case.truth.member.sum() >= _EXPECTED]
    for adversary in inspection.tested:
        if any(limit.field == "site" for limit in inspection.limits_on(adversary.name)):
            absent = missing
        else:
            absent = overlooked if case.truth.owners_known and not case.profile.records.site else []
        if absent:
            cause = f"none of the members is from {listed(absent)}, which may leak more"
            yield Premise.of("view", "open", cause, _FROM_ALL, adversaries=(adversary.name,))
