"""What the person who signs reads first: severity, the worst off, coverage and next steps."""

import math
import shlex
from collections.abc import Iterator
from typing import cast

from cia_cli.reports.figures import percent
from cia_cli.reports.wording import TITLES, rate, skips
from cia_cli.schema.documents.audit import RATES, EpsilonBound, Findings, Severity, Trial
from cia_cli.verdict.gate import could_vouch

# The least share of members recognised at 1% FPR. Where that rate cannot be set, the least AUC.
_LEVELS: dict[Severity, tuple[float, float]] = {"critical": (0.5, 0.9), "high": (0.1, 0.75)}
_FEW_TRAINED = 0.5
_FROM_A_TABLE = "cia audit --predictions FILE"
RULE = (
    "Critical: half of the members, overall or at one site, are recognised at 1% false alarms, or "
    "a claimed epsilon is refuted. High: a tenth are. Moderate: any other leak. Where that rate "
    "cannot be set, an AUC of 0.9 or 0.75 stands in. Unknown: no leak was found, and the audit "
    "could not vouch for that."
)


def severity(findings: Findings) -> Severity:
    if findings.epsilon and findings.epsilon.refuted:
        return "critical"
    leaking = [a for a in findings.adversaries if a.verdict == "leak" and a.strongest]
    for level, (least_tpr, least_auc) in _LEVELS.items():
        for adversary in leaking:
            trial, site = cast(Trial, adversary.strongest), adversary.worst_site
            if (tpr := trial.rates[0].tpr) is None:
                if trial.auc.value >= least_auc:
                    return level
            elif max(tpr.value, site.tpr.low if site else 0) >= least_tpr:
                return level
    if findings.verdict == "leak":
        return "moderate"
    unsure = findings.problems or findings.verdict == "not tested"
    unsure = unsure or any(each.failed for each in findings.skipped)
    return "unknown" if unsure or not could_vouch(findings) else "none found"


def worst_off(findings: Findings) -> Iterator[str]:
    """For the widest view that finds a leak."""
    for adversary in [each for each in findings.adversaries if each.verdict == "leak"][-1:]:
        groups = {"site": adversary.worst_site, "label": adversary.worst_class}
        named = [
            f"the {kind} {each.name}, with {each.tpr.value:.0%} recognised "
            f"(at least {each.tpr.low:.0%})"
            for kind, each in groups.items()
            if each and each.name is not None and each.tpr.low > RATES[0]
        ]
        if named:
            yield f"Worst off: {', and '.join(named)}."
        if (person := adversary.person) and person.tpr:
            yield (
                f"Of the {person.members:,} people or groups scored, {percent(person.tpr)} are "
                f"recognised as having taken part, at {rate(person.fpr_target)} false alarms."
            )


def epsilon(bound: EpsilonBound) -> str:
    words = (
        f"Canaries show that epsilon is at least {bound.lower:.2f}"
        if bound.lower
        else "The canaries prove no epsilon above 0"
    ) + f" (delta {bound.delta:g}, {bound.confidence:.0%} confidence)."
    if bound.claimed is None:
        return f"{words} None was claimed."
    claim = f"The {bound.claim} epsilon of {bound.claimed:.3g}"
    return f"{words} {claim} is {'refuted' if bound.refuted else 'not refuted, nor proved'}."


def covered(findings: Findings) -> Iterator[str]:
    if tested := [each for each in findings.adversaries if each.strongest and each.counts]:
        methods, counts = {t.method for a in tested for t in a.tried}, tested[-1].counts
        assert counts is not None
        yield (
            f"{len(methods)} membership attack(s), on {counts.members:,} members and "
            f"{counts.non_members:,} outsiders."
        )
    found = [each for each in tested if each.control.outcome == "found"]
    if found and findings.from_predictions:
        yield "The outputs are fine enough to show records that were learnt by heart."
    elif found:
        least = math.floor(100 * min(each.coverage or 0 for each in found))
        share = "all" if least == 100 else f"at least {least}%"
        yield (
            f"{len(found)} of the {len(tested)} attackers found the leak in a rehearsal on this "
            f"model, and read {share} of its trained parameters."
        )


def not_covered(findings: Findings) -> Iterator[str]:
    if findings.rows and findings.rows_trained and _few_trained(findings):
        yield (
            f"Only {findings.rows_trained / findings.rows:.0%} of the {findings.rows:,} rows "
            "trained this simulation. A training on all of them may leak otherwise."
        )
    for each in findings.adversaries:
        if each.strongest and each.control.outcome == "missed":
            yield f"{TITLES[each.name]}: its attacks missed a rehearsed leak, so it could not see."
        elif each.strongest and each.control.reason:
            yield f"{TITLES[each.name]}: no rehearsal, as {each.control.reason}."
    if not any(each.sources_tried for each in findings.adversaries):
        yield "Naming a record's client (source inference): not tested."
    yield from skips(findings.skipped)
    if findings.from_predictions:
        yield (
            "Only these outputs were attacked. The model itself may give away far more: a forest's "
            "leaves, support vectors and nearest neighbours hold training records."
        )
        yield (
            "Nothing checks that the members trained the model, that their outputs are its own and "
            "not out-of-fold, or that the non-members' inputs are like theirs and no copies."
        )
    elif findings.recorded and findings.verdict != "leak":
        if all(each.control.outcome != "found" for each in findings.adversaries[1:]):
            yield "With the final model alone, nothing checks that the members really trained it."
        elif findings.declared_defences:
            yield "A defence that hides the members also hides whether they really trained the run."
    if findings.claims_epsilon and findings.epsilon is None:
        yield "The claimed epsilon was not tested, for lack of canaries."


def next_steps(findings: Findings, run: str) -> list[str]:
    """Shell commands, each with its reason as a comment."""
    name, steps = shlex.quote(run), []

    def again(suffix: str, flags: str) -> str:
        return f"cia audit --profile {name} {flags} --out {shlex.quote(f'{run}-{suffix}')}"

    if findings.from_predictions:
        if findings.problems or findings.unfit_to_judge:
            steps.append((_FROM_A_TABLE, "after mending what the warnings name"))
        elif all(t.method != "lira" for a in findings.adversaries for t in a.tried):
            steps.append((_FROM_A_TABLE, "with ref1_ columns from a model of other records"))
    elif findings.problems:
        given = "--members PATH --non-members PATH"
        steps.append((f"cia audit {name} {given}", "after mending what the warnings name"))
    if any(each.by_choice for each in findings.skipped):
        steps.append((f"cia audit {name}", "run the attacks that were left out"))
    blind = any(each.control.outcome == "missed" for each in findings.adversaries)
    if blind and findings.recorded and not findings.from_predictions:
        steps.append((f"cia audit {name} --set training.KEY=VALUE", "say how the clients trained"))
    if findings.claims_epsilon and findings.epsilon is None:
        own = "cia canaries --data PATH --count 400 --out canaries"
        simulated = again("canaries", "--canaries 100")
        steps.append((own if findings.recorded else simulated, "test the claimed epsilon"))
    elif findings.verdict == "leak" and not (findings.claims_epsilon or findings.from_predictions):
        if findings.recorded:
            steps.append(("cia sweep --profile defences --data PATH", "see which defence holds"))
        else:
            steps.append((again("dp", "--defence dp-sgd"), "train again with privacy"))
            steps.append((f"cia compare {name} {shlex.quote(f'{run}-dp')}", "see what it costs"))
    if _few_trained(findings):
        more = again("larger", "--set split.members=0.8")
        steps.append((more, "train on more of the rows"))
    if severity(findings) == "none found":
        steps.append((f"cia audit {name} --fail-above {findings.widest.name}.tpr=0.05", "gate it"))
    return [f"{command}  # {why}" for command, why in steps]


def _few_trained(findings: Findings) -> bool:
    return bool(findings.rows and (findings.rows_trained or 0) < _FEW_TRAINED * findings.rows)
