"""Sentences that the terminal and the report share."""

import math
from collections.abc import Iterator, Sequence

from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.recovery import account
from cia_cli.schema.documents.attacks import CustomDocument
from cia_cli.schema.documents.audit import (
    NARROWER_VIEW,
    WORST_SITE,
    AdversaryResult,
    AtRate,
    BlindControl,
    Findings,
    Judgement,
    Skipped,
    UnknownRecords,
)
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.comparison import Cell, is_about_the_participant
from cia_cli.schema.documents.participant import EmbeddingFigures, PropertyFigures
from cia_cli.verdict.limits import is_on_quality

TITLES = {
    "model": "Holder of the model",
    "participant": "Participant",
    "aggregate": "Server with secure aggregation",
    "server": "Server without secure aggregation",
}
VERDICTS = {"leak": "leak found", "no evidence": "no leak found", "not tested": "not tested"}
SUBJECTS = {
    "model": "whoever holds the final model",
    "participant": "a participant",
    "aggregate": "a server with secure aggregation",
    "server": "a server without secure aggregation",
}


def verdict(findings: Findings, gate: Sequence[Judgement] = ()) -> str:
    """Where no leak was found and a gate is not passed, it says that first."""
    if findings.verdict != "leak" and (withheld := [a for a in findings.adversaries if a.withheld]):
        return (
            "The attacks tell the members from the others, but that is no sign of membership here, "
            f"since {withheld[-1].reason}."
        )
    if findings.verdict == "not tested" and findings.from_predictions and is_blind(findings.widest):
        return (
            "The audit could not see: in outputs as coarse as these, even records that were learnt "
            "by heart would not stand out. That it found no leak says nothing."
        )
    if findings.verdict == "not tested" and any(map(is_blind, findings.adversaries)):
        return (
            "The audit could not see: its attacks missed a leak that was put into a rehearsal on "
            "this model. That they found none here says nothing."
        )
    failed = [each.figure for each in gate if each.outcome == each.fails]
    if findings.verdict == "no evidence" and failed and all(map(is_on_quality, failed)):
        return "The gate is not passed. No attack beat chance, but the model's quality falls short."
    if findings.verdict == "no evidence" and failed:
        return "The gate is not passed. No attack beat chance, but that does not prove the limit."
    if findings.verdict == "no evidence" and not passed(gate):
        return "The gate is not passed. No attack beat chance, but the limit could not be judged."
    if findings.verdict == "no evidence" and findings.doubt:
        return f"No leak was found, but that says little: {findings.doubt}."
    if findings.verdict == "not tested":
        return "No attack could be run, so this audit says nothing about the model."
    if findings.verdict == "no evidence":
        return (
            "These attacks found no leak. That does not show that there is none: a small leak, "
            "or one that needs another attack, would not be seen."
        )
    who = [SUBJECTS[each.name] for each in findings.adversaries if each.verdict == "leak"]
    to = "every attacker tested" if len(who) == len(SUBJECTS) else _listed(who)
    of_records = [name for each in findings.adversaries for name in on_records(each)]
    others = "".join(f" {custom(each)}" for each in findings.custom if each.leak)
    others += "".join(f" {a.finding}" for a in map(account, findings.recoveries) if a.leak)
    if not (of_records or others):
        return "This training gives away a property of one participant's data, to another."
    if not of_records:
        return f"This training leaks, to {to}.{others}"
    only_sources = all(name.startswith("source ") for name in of_records)
    what = "which client holds a record" if only_sources else "which records were used"
    also = any(name.startswith("property ") for a in findings.adversaries for name in a.shown_by)
    also_words = " A participant also learns a property of another's data." * also
    return f"This training gives away {what}, to {to}.{also_words}{others}"


def is_blind(adversary: AdversaryResult) -> bool:
    missed = adversary.control.outcome == "missed"
    return adversary.verdict == "not tested" and missed and not adversary.withheld


def passed(gate: Sequence[Judgement]) -> bool:
    return all(each.outcome == "within" for each in gate)


def outcome(adversary: AdversaryResult) -> str:
    if adversary.withheld:
        return "withheld"
    return "could not see" if is_blind(adversary) else VERDICTS[adversary.verdict]


def headline(findings: Findings, gate: Sequence[Judgement] = ()) -> str:
    if findings.verdict == "no evidence" and not passed(gate):
        return "gate not passed"
    unsure = (outcome(a) for a in findings.adversaries[::-1] if a.withheld or is_blind(a))
    words = VERDICTS[findings.verdict]
    words = next(unsure, words) if findings.verdict == "not tested" else words
    return f"{words}, gate {'passed' if passed(gate) else 'not passed'}" if gate else words


def custom(document: CustomDocument) -> str:
    return f"{document.kind.capitalize()} attack {document.method}: {document.finding}"


def _attack(shown_by: str) -> str:
    between = " attack on " if shown_by.startswith("attribute ") else " attack "
    return f"{shown_by} ".replace(" ", between, 1).rstrip()


def on_records(adversary: AdversaryResult) -> list[str]:
    """The membership and source attacks that beat chance."""
    tried = {WORST_SITE, *(trial.method for trial in adversary.tried)}
    return [name for name in adversary.shown_by if name in tried or name.startswith("source ")]


def finding(adversary: AdversaryResult) -> str:
    """What the adversary achieves, or else what was tried and what could have been missed."""
    if NARROWER_VIEW in adversary.shown_by:
        return "Its own attacks find little, but it holds a narrower view that finds a leak."
    only_others = adversary.verdict != "not tested" and not adversary.strongest
    words = ["Membership was not tested." if only_others else _about_members(adversary)]
    words += [_about_property(auc)] if (auc := adversary.property_auc) else []
    known = (*on_records(adversary), *(n for n in adversary.shown_by if n.startswith("property ")))
    words += [f"The {_attack(n)} found a leak." for n in adversary.shown_by if n not in known]
    return " ".join(words)


def embedding(figures: EmbeddingFigures) -> str:
    if not (figures.recall and figures.fpr):
        return "No record could be evaluated."
    return (
        f"It finds {figures.recall.value:.1%} of the others' texts, while wrongly flagging "
        f"{figures.fpr.value:.1%} of outsiders."
    )


def property_finding(figures: PropertyFigures) -> str:
    if figures.auc is None:
        return "The target never has the property, so only the mean score can be read."
    words = _about_property(figures.auc)
    control = figures.label_only_auc
    if control and control.low > 0.5 and control.high >= figures.auc.low > 0.5:
        words += " The batches' classes alone would tell as much, so that may be all it sees."
    return words


def property_facts(figures: PropertyFigures) -> Iterator[tuple[str, str]]:
    if figures.label_only_auc:
        yield "AUC from the classes alone", decimal(figures.label_only_auc)
    yield "Correlation with the label", f"{figures.correlation:.2f}"
    yield "Mean score, all rounds", decimal(figures.mean_score)
    if figures.control:
        yield "Mean score in the control", decimal(figures.control.mean_score)
        yield "AUC against the control", decimal(figures.control.auc)
    if figures.fraction < 1:
        yield "Share of a batch that has it", rate(figures.fraction)
    if figures.active:
        yield "Active, with weight", f"{figures.active:g}"
    if figures.shuffled:
        yield "The property's column", "shuffled"
    if figures.words:
        yield "Most telling words", ", ".join(each.word for each in figures.words)


def holders(figures: PropertyFigures) -> str:
    own, theirs = figures.attacker, figures.target
    return (
        f"It holds {own.records:,} records and the target {theirs.records:,} others; "
        f"{own.with_property:,} and {theirs.with_property:,} have the property."
    )


def blind(control: BlindControl) -> str:
    meaning = "The two sets differ in source." if control.sets_differ else "They look alike."
    return f"Members against non-members, without the model: AUC {decimal(control.auc)}. {meaning}"


def unknown(records: UnknownRecords) -> str:
    unlike = f" {records.unlike:,} differ from those even without the model, and are not judged."
    return (
        f"Of {records.count:,} records of unknown membership, {SUBJECTS[records.adversary]} flags "
        f"{records.flagged:,} at {rate(records.fpr_target)} false alarms. That rate holds if they "
        "come from the same source as the non-members."
    ) + unlike * bool(records.unlike)


def _about_property(auc: Figure) -> str:
    if auc.low <= 0.5:
        return f"It found no property; an AUC of up to {auc.high:.2f} could have been missed."
    return (
        f"Of two rounds, it picks the one with the property {auc.value:.0%} of the time; a guess "
        "does 50%."
    )


def _about_members(adversary: AdversaryResult) -> str:
    if (trial := adversary.strongest) is None:
        return f"Not tested: {adversary.reason}."
    if is_blind(adversary):
        return "Its attacks missed the leak in a rehearsal, so a low figure here says nothing."
    if adversary.withheld:
        return f"It tells the two sets apart, which is no sign of membership: {adversary.reason}."
    tried, at = list(dict.fromkeys(each.method for each in adversary.tried)), trial.rates[0]
    if not (shown_by := on_records(adversary)):
        auc = math.ceil(1000 * max(each.auc.high for each in adversary.tried)) / 1000
        missed = f"an AUC of up to {auc:g}"
        if tprs := [tpr.high for each in adversary.tried if (tpr := each.rates[0].tpr)]:
            tpr_high, alarms = math.ceil(1000 * max(tprs)) / 10, rate(at.fpr_target)
            missed += f", or {tpr_high:g}% of members recognised at {alarms} false alarms"
        return f"Tried {_listed(tried)}. With this many records, {missed} could have been missed."
    if WORST_SITE in shown_by and (site := adversary.worst_site):
        return f"It finds little overall, but at least {site.tpr.low:.0%} of one site's members."
    if trial.method not in adversary.shown_by:
        return f"{trial.method} was chosen and found little, but {_listed(shown_by)} beat chance."
    at = next((each for each in trial.rates if each.beats_chance), at)
    if not (at.tpr and at.fpr and at.beats_chance):
        often = f"{trial.auc.value:.0%} of the time"
        return f"It picks the training record out of two {often}; a guess does 50%."
    words = (
        f"It recognises {at.tpr.value:.1%} of the training records, while wrongly accusing "
        f"{at.fpr.value:.1%} of outsiders."
    )
    if at.chain_recall:
        words += f" It traces {at.chain_recall.value:.1%} of them to the client that holds them."
    return words


def needed(adversary: AdversaryResult) -> str | None:
    """Of the first rate that too few records cannot set."""
    assert adversary.strongest is not None
    assert adversary.counts is not None
    for at in (at for at in adversary.strongest.rates if at.tpr is None):
        return (
            f"{rate(at.fpr_target)} false alarms needs {at.calibration_needed:,} outsiders to set "
            f"the threshold, and there are {adversary.counts.calibration:,}"
        )
    return None


def at_rate(at: AtRate, figure: Figure | None) -> str:
    return f"needs {at.calibration_needed:,} records" if at.tpr is None else percent(figure)


def judgement(judged: Judgement) -> str:
    limit = f"{judged.figure} = {judged.limit:g}"
    reason = f": {judged.reason}" if judged.reason else ""
    if judged.outcome == "not judged":
        return f"Not judged against {limit}{reason}."
    end = judged.upper_end if judged.fails == "above" else judged.lower_end
    if judged.figure == "epsilon" or (judged.outcome != "within" and judged.reason):
        return f"{judged.outcome.capitalize()} the limit {limit}{reason}."
    if judged.outcome != "within":
        return f"{judged.outcome.capitalize()} the limit {limit}: the interval reaches {end:.4g}."
    without = f", {judged.reason}" if judged.reason else ""
    return f"Within the limit {limit}: the intervals end at {end:.4g}{without}."


def skips(skipped: Sequence[Skipped]) -> Iterator[str]:
    for reason, why in dict.fromkeys((each.reason, each.why) for each in skipped):
        names = (
            f"source {each.name}" if each.kind == "source" else each.name or "a plugin"
            for each in skipped
            if each.reason == reason
        )
        word = {"failed": "Failed", "gap": "Gap, could not work"}.get(why, "Skipped")
        yield f"{word}: {', '.join(names)} ({reason.rstrip('.')})."


def not_applying(skipped: Sequence[Skipped]) -> Iterator[str]:
    if names := [each.name for each in skipped]:
        yield f"Not for this kind of run: {', '.join(names)}."


def swept(cells: Sequence[Cell]) -> str:
    audits = [cell.findings for cell in cells if cell.findings]
    if is_about_the_participant(cells):
        if not (texts := [each for audit in audits for each in audit.embeddings]):
            return "A participant's attacks."
        return (
            "A participant's attacks. The embedding's precision is for about "
            f"{texts[0].member_share:.0%} of the texts being members."
        )
    tried = list(dict.fromkeys(trial.method for audit in audits for trial in audit.server.tried))
    skipped = (each for audit in audits for each in audit.skipped if each.kind == "membership")
    left_out = {s.name: None for s in skipped if s.name not in tried and s.view != "participant"}
    words = f"The server's best of {_listed(tried)}." if tried else "No attack was run."
    return f"{words} Not run, and perhaps stronger: {', '.join(left_out)}." if left_out else words


def rate(share: float) -> str:
    return f"{100 * share:.3g}%"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
