"""Says for each adversary whether it has found a leak, and for the audit as a whole.

The verdict `leak` is the union of many tests. They share a 5% chance of a false alarm: 3% for the
membership attacks, and 0.5% each for the sites, source inference, properties, and recovered values.
"""

from collections.abc import Iterator
from typing import Any

from cia_cli.schema.documents.audit import (
    NARROWER_VIEW,
    RATES,
    WORST_SITE,
    AdversaryResult,
    Exposure,
    Findings,
    Problem,
    Trial,
    Verdict,
)
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.specs import HOLDS, ViewName

_FOR_MEMBERSHIP, FOR_OTHERS = 0.03, 0.005


def concluded(findings: Findings) -> Findings:
    """With the verdicts, problems and warnings that follow from its figures and premises."""
    adversaries = [_judged(findings, _widened(findings, each)) for each in findings.adversaries]
    failed = [each for each in findings.premises if each.status == "failed"]
    problems = [Problem(cause=p.cause, advice=p.remedy or "", views=p.adversaries) for p in failed]
    unmet = (each for each in findings.premises if not each.holds)
    warnings = [*(each.words for each in unmet), *(each.text for each in findings.caveats)]
    found = {"verdict": _overall(adversaries), "adversaries": adversaries, "problems": problems}
    return findings.model_copy(update=found | {"warnings": list(dict.fromkeys(warnings))})


def beats_chance(findings: Findings, trial: Trial) -> bool:
    attacks = {each.title for adversary in findings.adversaries for each in adversary.tried}
    return trial.p_value is not None and trial.p_value * len(attacks) <= _FOR_MEMBERSHIP


def exposed_sites(findings: Findings, adversary: AdversaryResult) -> list[Exposure]:
    """Those whose members stand out from non-members like them."""
    level = FOR_OTHERS / max(sum(len(each.sites) for each in findings.adversaries), 1)
    return [site for site in adversary.sites if site.p_value is not None and site.p_value <= level]


def confounders(findings: Findings, adversary: ViewName) -> list[Premise]:
    """The premises without which a difference between the two sets is no sign of membership."""
    unlike = [p for p in findings.unmet(adversary, "non-members") if p.status == "failed"]
    return unlike + findings.unmet(adversary, "independence")


def _widened(findings: Findings, adversary: AdversaryResult) -> AdversaryResult:
    """An adversary finds no less than one whose view it holds."""
    if (chosen := adversary.strongest) is None:
        return adversary
    tried, most = list(adversary.tried), max(each.found for each in adversary.tried)
    for held in (each for each in findings.adversaries if each.name in HOLDS[adversary.name]):
        # A participant's figure is of fewer records, and may be higher by chance alone.
        better = (each for each in held.tried if each.found > most and beats_chance(findings, each))
        tried += better if held.name == "participant" else ()
        theirs = held.strongest
        if theirs and theirs.found > chosen.found and beats_chance(findings, theirs):
            tpr = theirs.rates[0].tpr
            if held.name != "participant" and (tpr is None or theirs.rates[0].beats_chance):
                # A server's trial of the same attack also has the chain's figures.
                chosen = next((each for each in tried if each.title == theirs.title), chosen)
            elif (tpr or theirs.auc).low > max(chosen.found, RATES[0]):
                chosen = max(tried, key=lambda each: each.found)
    return adversary.model_copy(update={"strongest": chosen, "tried": tried})


def _signs(findings: Findings, adversary: AdversaryResult) -> Iterator[str]:
    methods = [trial.method for trial in adversary.tried if beats_chance(findings, trial)]
    yield from methods
    if not methods and exposed_sites(findings, adversary):
        yield WORST_SITE
    source = adversary.source
    if source != "not tested" and source.accuracy.low > source.label_only_accuracy.high:
        yield f"source {source.method}"
    yield from (name for name, leak in _other_kinds(findings, adversary.name) if leak)


def _other_kinds(findings: Findings, adversary: ViewName) -> list[tuple[str, bool]]:
    return [shown for each in findings.attacks if (shown := each.leak_to(adversary))]


def _judged(findings: Findings, adversary: AdversaryResult) -> AdversaryResult:
    if not (adversary.tried or _other_kinds(findings, adversary.name)):
        return adversary.model_copy(update={"verdict": "not tested", "shown_by": []})
    held = (each for each in findings.adversaries if each.name in HOLDS[adversary.name])
    signs = list(dict.fromkeys(_signs(findings, adversary)))
    signs = signs or [NARROWER_VIEW] * any(any(_signs(findings, each)) for each in held)
    found: dict[str, Any] = {"verdict": "leak" if signs else "no evidence", "withheld": False}
    doubts = [each for view in HOLDS[adversary.name] for each in confounders(findings, view)]
    if signs and doubts:
        signs, found = [], {"verdict": "not tested", "withheld": True, "reason": doubts[0].cause}
    elif not signs and adversary.control.outcome == "missed":
        reason = "its attacks missed the leak in a rehearsal, so the audit could not see"
        found |= {"verdict": "not tested", "reason": reason}
    return adversary.model_copy(update=found | {"shown_by": signs})


def _overall(adversaries: list[AdversaryResult]) -> Verdict:
    verdicts = {each.verdict for each in adversaries}
    if "leak" in verdicts:
        return "leak"
    unsure = any(each.withheld or each.control.outcome == "missed" for each in adversaries)
    return "no evidence" if "no evidence" in verdicts and not unsure else "not tested"
