"""The one thing to do next, as a shell command and its reason.

Each step leads on: from a leak to protection, from an open premise to a gate that can be judged,
and from a pass to a report to sign.
"""

from typing import NamedTuple, cast

from cia_cli.schema.documents.audit import AdversaryResult, Findings, Judgement
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.documents.signing import FollowUp
from cia_cli.schema.specs import ViewName
from cia_cli.verdict.commands import Commands, as_set, repeated
from cia_cli.verdict.gate import judge
from cia_cli.verdict.limits import Limit, is_on_quality
from cia_cli.verdict.quality import PREMISES

_FEW_TRAINED = 0.5
# Where the user has set no limit. The AUC stands in if there are too few records for the TPR.
_USUAL_TPR, _USUAL_AUC = 0.1, 0.6


class Step(NamedTuple):
    command: str
    why: str

    def __str__(self) -> str:
        return f"{self.command}  # {self.why}"


def next_step(findings: Findings, follow_up: FollowUp, commands: Commands) -> Step:
    gate, usual = commands.gate, _usual_limit(findings)
    on_leak = [each for each in gate if not is_on_quality(each.figure)]
    if failed := _to_protect(findings, on_leak, usual):
        return _protection(follow_up, commands, failed)
    if findings.widest.strongest and not findings.premises:
        return Step(commands.audit(), "audit it again, since this release checks the premises")
    unjudged = [each for each in gate if each.outcome == "not judged"]
    above = [each for each in on_leak if each.outcome == "above"]
    unmet = [premise for each in unjudged + above for premise in _unmet(findings, each)]
    unmet += [] if on_leak else findings.unmet(findings.widest.name)
    # No attack beat chance, so only the width of its interval puts a figure above the limit.
    too_unsure = above and not any(each.withheld for each in findings.adversaries)
    left_out = any(each.why == "choice" for each in findings.skipped)
    if left_out and (unjudged or above or not on_leak):
        return Step(commands.audit(), "run the attacks that were left out")
    if too_unsure or any(each.name == "size" for each in unmet):
        return _more_records(follow_up, commands)
    if unmet:
        return _closing(follow_up, commands, unmet)
    if unjudged:
        what = f"once {unjudged[0].figure} can be judged"
        return _again(follow_up, commands, what)
    if any(each.outcome != "within" for each in gate):
        return Step(commands.copy_report(), "keep this report, and train a better model")
    if on_leak:
        return Step(commands.copy_report(), "keep a copy to sign, which no audit overwrites")
    return Step(commands.audit("--fail-above", f"{usual.name}={usual.value}"), "hold it to a limit")


def _usual_limit(findings: Findings) -> Limit:
    widest = findings.widest
    if widest.strongest and not widest.strongest.rates[0].tpr:
        return Limit.named(f"{widest.name}.auc", _USUAL_AUC)
    if not widest.strongest and findings.adversary("participant").property_auc:
        return Limit.named("participant.property", _USUAL_AUC)
    return Limit.named(f"{widest.name}.tpr", _USUAL_TPR)


def _to_protect(findings: Findings, on_leak: list[Judgement], usual: Limit) -> dict[str, float]:
    """The limits that only another training can meet. A leak that is within them needs none."""
    failed = {}
    for each in on_leak or [judge(usual, findings)]:
        if each.figure == "epsilon":
            needs_training = each.outcome == "above" or not (findings.claim or findings.recorded)
        else:
            needs_training = (
                each.outcome == "above" and _adversary(findings, each).verdict == "leak"
            )
        if needs_training:
            failed[each.figure] = each.limit
    return failed


def _protection(follow_up: FollowUp, commands: Commands, limits: dict[str, float]) -> Step:
    if follow_up.no_protection == "records":
        return _more_records(follow_up, commands)
    if follow_up.source in ("simulated", "recorded") and not follow_up.no_protection:
        # The choice has to pass the gates that this training passed, too.
        every = limits | {each.figure: each.limit for each in commands.gate}
        return Step(commands.protect(every), "find a training that leaks less")
    if follow_up.ranked:
        return Step(
            commands.copy_report(), "keep this report, and train a model that overfits less"
        )
    ranking = commands.audit("--riskiest", commands.named("riskiest.csv"))
    return Step(ranking, "see which records are most exposed")


def _adversary(findings: Findings, judged: Judgement) -> AdversaryResult:
    return findings.adversary(cast(ViewName, judged.figure.partition(".")[0]))


def _unmet(findings: Findings, judged: Judgement) -> list[Premise]:
    if "." in judged.figure and not is_on_quality(judged.figure):
        return findings.unmet(_adversary(findings, judged).name)
    names = ("privacy",) if judged.figure == "epsilon" else PREMISES
    return [each for each in findings.premises if each.name in names and not each.holds]


def _more_records(follow_up: FollowUp, commands: Commands) -> Step:
    if follow_up.larger_split:
        larger = commands.train("larger", *as_set(follow_up.larger_split))
        return Step(larger, "hold more records out, to narrow the intervals")
    return _again(follow_up, commands, "once there are more records, to narrow the intervals")


def _closing(follow_up: FollowUp, commands: Commands, unmet: list[Premise]) -> Step:
    """Vouching is offered only where nothing else stands in the way."""
    if others := [each.name for each in unmet if each.status == "failed" or not each.vouch]:
        return _again(follow_up, commands, f"once you have done what the premise {others[0]} asks")
    facts = sorted({each.vouch for each in unmet if each.vouch})
    why = "vouch for the open premises, but only if you know that they hold"
    return Step(commands.audit(*repeated("--vouch", facts)), why)


def _again(follow_up: FollowUp, commands: Commands, when: str) -> Step:
    """For what only the user can change. A run reads the user's files anew for each audit."""
    if follow_up.source == "estimator":
        return Step(commands.copy_report(), f"keep this report, and audit from Python again {when}")
    if follow_up.source == "simulated" and "records.members" not in follow_up.reopening.settings:
        return Step(commands.train("again"), f"train and audit again {when}")
    return Step(commands.audit(), f"audit again {when}")


def trained_on_few(findings: Findings) -> bool:
    return bool(findings.rows and (findings.rows_trained or 0) < _FEW_TRAINED * findings.rows)
