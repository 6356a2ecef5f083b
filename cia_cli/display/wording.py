"""Sentences that the terminal and the report share."""

import math
from collections.abc import Iterator, Sequence

from cia_cli.display.console import percent
from cia_cli.documents.audit import Adversary, AtRate, Findings, Judgement, Skipped
from cia_cli.documents.base import Figure
from cia_cli.documents.defences import DefenceUse
from cia_cli.documents.sweep import Cell

TITLES = {
    "model": "Holder of the model",
    "participant": "Participant",
    "aggregate": "Server with secure aggregation",
    "server": "Server without secure aggregation",
}
VERDICTS = {"leak": "leak found", "no evidence": "no leak found", "not tested": "not tested"}
_SUBJECTS = {
    "model": "whoever holds the final model",
    "participant": "a participant",
    "aggregate": "a server with secure aggregation",
    "server": "a server without secure aggregation",
}


def verdict(findings: Findings) -> str:
    if findings.verdict == "not tested":
        return "No attack could be run, so this audit says nothing about the model."
    if findings.verdict == "no evidence":
        return (
            "These attacks found no leak. That does not show that there is none: a small leak, "
            "or one that needs another attack, would not be seen."
        )
    who = [_SUBJECTS[each.name] for each in findings.adversaries if each.verdict == "leak"]
    to = "every attacker tested" if len(who) == len(_SUBJECTS) else _listed(who)
    shown_by = [name for each in findings.adversaries for name in each.shown_by]
    only_sources = all(name.startswith("source ") for name in shown_by)
    what = "which client holds a record" if only_sources else "which records were used"
    return f"This training gives away {what}, to {to}."


def finding(adversary: Adversary) -> str:
    """What the adversary achieves, or else what was tried and what could have been missed."""
    if (trial := adversary.strongest) is None:
        return f"Not tested: {adversary.reason}."
    tried, at = [each.method for each in adversary.tried], trial.rates[0]
    if adversary.verdict == "no evidence":
        auc = math.ceil(1000 * max(each.auc.high for each in adversary.tried)) / 1000
        missed = f"an AUC of up to {auc:g}"
        if tprs := [tpr.high for each in adversary.tried if (tpr := each.rates[0].tpr)]:
            tpr_high = math.ceil(1000 * max(tprs)) / 10
            missed += (
                f", or {tpr_high:g}% of members recognised at {rate(at.fpr_target)} false alarms"
            )
        return f"Tried {_listed(tried)}. With this many records, {missed} could have been missed."
    if trial.method not in adversary.shown_by:
        others = _listed(adversary.shown_by)
        return f"{trial.method} was chosen and found little, but {others} beat chance."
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


def at_rate(at: AtRate, figure: Figure | None) -> str:
    return f"needs {at.calibration_needed:,} records" if at.tpr is None else percent(figure)


def chained(adversary: Adversary, at: AtRate, figure: Figure | None) -> str:
    return at_rate(at, figure) if adversary.sources_tried else "not tested"


def judgement(judged: Judgement) -> str:
    limit, reason = (
        f"{judged.figure} = {judged.limit:g}",
        f": {judged.reason}" if judged.reason else "",
    )
    if judged.outcome == "not judged" or judged.upper_end is None:
        return f"Not judged against {limit}{reason}."
    if judged.outcome == "above":
        return f"Above the limit {limit}: the interval reaches {judged.upper_end:.4g}."
    without = f", {judged.reason}" if judged.reason else ""
    return f"Within the limit {limit}: the intervals end at {judged.upper_end:.4g}{without}."


def skips(skipped: Sequence[Skipped]) -> Iterator[str]:
    for reason, failed in dict.fromkeys((each.reason, each.failed) for each in skipped):
        names = (
            f"source {each.name}" if each.kind == "source" else each.name or "a plugin"
            for each in skipped
            if each.reason == reason
        )
        yield f"{'Failed' if failed else 'Skipped'}: {', '.join(names)} ({reason.rstrip('.')})."


def swept(cells: Sequence[Cell]) -> str:
    servers = (cell.findings.server for cell in cells if cell.findings)
    tried = list(dict.fromkeys(trial.method for server in servers for trial in server.tried))
    left_out = {
        each.name: None
        for cell in cells
        if cell.findings
        for each in cell.findings.skipped
        if each.kind == "membership" and each.name not in tried and each.view != "participant"
    }
    words = f"The server's best of {_listed(tried)}." if tried else "No attack was run."
    return f"{words} Not run, and perhaps stronger: {', '.join(left_out)}." if left_out else words


def rate(share: float) -> str:
    return f"{100 * share:.3g}%"


def defence(use: DefenceUse) -> str:
    options = ", ".join(f"{key} {value}" for key, value in use.options.items() if value is not None)
    words = f"{use.name} ({options}). {use.summary}" if options else f"{use.name}. {use.summary}"
    if use.guarantee:
        bound = use.guarantee
        return (
            f"{words} The accountant's epsilon is {bound.epsilon:.3g} at delta {bound.delta:g}, "
            "if the seed is secret and the records' preprocessing is public."
        )
    return f"{words} It comes with no epsilon."


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
