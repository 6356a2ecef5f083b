"""Was everything attacked that each adversary holds?"""

from collections.abc import Iterator

from cia_cli.base.errors import listed
from cia_cli.base.references import is_on_hub
from cia_cli.checks.base import Inspection, check
from cia_cli.models import timm_models
from cia_cli.schema.documents.premises import ON_ROUNDS, Premise
from cia_cli.sources.caveats import unstored


@check(reads="weights")
def all_that_is_held(inspection: Inspection) -> Iterator[Premise]:
    case, findings = inspection.case, inspection.findings
    of_records = [name for name in ON_ROUNDS if not inspection.is_about_property(name)]
    for each in unstored(case):
        yield each.model_copy(update={"adversaries": tuple({*each.adversaries} & {*of_records})})
    name, site = case.architecture.name, case.profile.records.site
    public = is_on_hub(name) or name.startswith(timm_models.PREFIX)
    if case.truth.clients and (public or case.architecture.lora or case.profile.model.base):
        yield Premise.of(
            "view",
            "open",
            "the training began from weights that may be public. Whoever has both those and the "
            "final ones can read the change, which this adversary's attacks do not",
            "Put the limit on the adversary aggregate, which holds that change and more.",
            adversaries=("model",),
            vouch="no-base",
        )
    if tried := findings.adversary("participant").participants:
        cause = f"{len(tried)} of the {len(case.truth.clients)} clients played the participant"
        if case.profile.attack.participant and len(case.truth.clients) > 1:
            remedy = "Another may find more. Leave out attack.participant."
            yield Premise.of("view", "open", cause, remedy, adversaries=("participant",))
        elif len(tried) < len(case.truth.clients) and not case.profile.data.property:
            cause += f" ({listed(tried)}), with the largest and the smallest"
        yield Premise.of("view", "shown", cause, adversaries=("participant",))
    whose = f", for the records of {site} alone" if site else ""
    yield Premise.of("view", "shown", f"all that this adversary holds was attacked{whose}")
