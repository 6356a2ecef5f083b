"""Was everything attacked that each adversary holds?"""

from collections.abc import Iterator

from cia_cli.base.errors import listed
from cia_cli.checks.base import Inspection, check
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise
from cia_cli.sources.caveats import unstored


@check(reads="weights")
def all_that_is_held(inspection: Inspection) -> Iterator[Premise]:
    case, findings = inspection.case, inspection.findings
    of_records = [name for name in ON_ROUNDS if not inspection.is_about_property(name)]
    for each in unstored(case):
        yield each.model_copy(update={"adversaries": tuple({*each.adversaries} & {*of_records})})
    if case.run.manifest.recording and not case.run.has_all_updates and "participant" in of_records:
        cause = "the run lacks updates that a participant would take out of the results as its own"
        remedy = "Record every update, with a budget_gb that holds them."
        yield Premise.of("view", "open", cause, remedy, adversaries=("participant",))
    if tried := findings.adversary("participant").participants:
        cause = f"{len(tried)} of the {len(case.truth.clients)} clients played the participant"
        alone = case.profile.attack.participant or case.profile.data.property
        if alone and len(case.truth.clients) > 1 and "participant" in of_records:
            key = "attack.participant" if case.profile.attack.participant else "--property"
            remedy = f"Another may find more. Leave out {key}."
            yield Premise.of("view", "open", cause, remedy, adversaries=("participant",))
        elif len(tried) < len(case.truth.clients) and not alone:
            cause += f" ({listed(tried)}), with the largest and the smallest"
        yield Premise.of("view", "shown", cause, adversaries=("participant",))
    whose = f", for the records of {site} alone" if (site := case.profile.records.site) else ""
    yield Premise.of("view", "shown", f"all that this adversary holds was attacked{whose}")
