"""How bad the leak is, in one word."""

from cia_cli.schema.documents.audit import NARROWER_VIEW, RATES, AdversaryResult, Findings, Severity
from cia_cli.verdict.leaks import beats_chance, exposed_sites

# The least share of members recognised at 1% FPR. Where that rate cannot be set, the least AUC.
_LEVELS: dict[Severity, tuple[float, float]] = {"critical": (0.5, 0.9), "high": (0.1, 0.75)}
# On enough records any trace is significant. One this faint helps no attacker.
_FAINT_AUC, _FAINT_TPR = 0.52, 2 * RATES[0]
RULE = (
    "Critical: half of the members, overall or at one site, are recognised at 1% false alarms, or "
    "a claimed epsilon is refuted. High: a tenth are. Where that rate cannot be set, an AUC of 0.9 "
    "or 0.75 stands in. Low: the leak is real, with an AUC under 0.52 and under 2% recognised. "
    "Moderate: any other leak. Unknown: no leak was found, and a premise is open or has failed."
)


def severity(findings: Findings) -> Severity:
    if findings.epsilon and findings.epsilon.refuted:
        return "critical"
    leaking = [each for each in findings.adversaries if each.verdict == "leak"]
    for level, least in _LEVELS.items():
        if any(_reaches(findings, adversary, *least) for adversary in leaking):
            return level
    if leaking:
        return "low" if all(_is_faint(findings, each) for each in leaking) else "moderate"
    proved = findings.premises and not findings.unmet(findings.widest.name)
    failed = any(each.failed for each in findings.skipped) or findings.problems
    none_found = proved and findings.verdict == "no evidence" and not failed
    return "none found" if none_found else "unknown"


def _reaches(findings: Findings, adversary: AdversaryResult, tpr: float, auc: float) -> bool:
    for trial in adversary.tried:
        figure, least = (trial.rates[0].tpr, tpr) if trial.rates[0].tpr else (trial.auc, auc)
        # The best of many attacks may be lucky, so only the chosen one counts at face value.
        if (figure.value if trial == adversary.strongest else figure.low) >= least:
            return True
    settable = adversary.strongest and adversary.strongest.rates[0].tpr
    # A site without non-members cannot raise a leak, but it counts once there is one.
    untested = [site for site in adversary.sites if site.p_value is None]
    sites = untested + exposed_sites(findings, adversary) if settable else []
    return any(site.tpr.low >= tpr for site in sites)


def _is_faint(findings: Findings, adversary: AdversaryResult) -> bool:
    of_membership = {NARROWER_VIEW, *(each.method for each in adversary.tried)}
    sites = (site for site in exposed_sites(findings, adversary) if site.tpr.low >= _FAINT_TPR)
    trials = [each for each in adversary.tried if beats_chance(findings, each)]
    faint = all(each.auc.high < _FAINT_AUC and each.found < _FAINT_TPR for each in trials)
    return faint and of_membership >= set(adversary.shown_by) and not any(sites)
