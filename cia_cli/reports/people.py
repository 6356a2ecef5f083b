"""The leak as so many of 100 people."""

import math
import re

from cia_cli.reports.wording import SUBJECTS, is_blind, rate
from cia_cli.schema.documents.audit import AdversaryResult, AuditDocument
from cia_cli.schema.documents.base import Figure

# They end a column's name, and do not say what it tells apart.
_MARKS = {"id", "no", "nr", "num", "number", "name", "key", "code", "uuid", "hash"}
_IRREGULAR = {"person": "people", "child": "children", "woman": "women", "staff": "staff"}
_SHORTEST_NOUN = 4


def leak_as_people(audit: AuditDocument) -> str | None:
    """For the widest view that finds a leak. None where no figure means what it seems to."""
    leaking = [each for each in audit.adversaries if each.verdict == "leak" and each.strongest]
    adversary = leaking[-1] if leaking else audit.widest
    if not adversary.strongest or adversary.withheld or is_blind(adversary):
        return None
    at, who = adversary.strongest.rates[0], SUBJECTS[adversary.name]
    if not (at.tpr and at.fpr):
        return (
            "There are too few non-members to count the records that can be recognised. Given two, "
            f"{who} picks the one that trained {adversary.strongest.auc.value:.0%} of the time, "
            "and a guess does 50%."
        )
    units, tpr, fpr, target = "records", at.tpr, at.fpr, at.fpr_target
    # A few people may show nothing where their many records do.
    person = adversary.person
    telling = person and person.tpr and (person.tpr.low > person.fpr_target or not at.beats_chance)
    if telling and person and person.tpr and person.fpr:
        units = plural(audit.subject.group_column if audit.subject else None)
        tpr, fpr, target = person.tpr, person.fpr, person.fpr_target
    # As in a gate, the upper end is the highest of all the attacks'.
    most = max(tpr.high, _highest(adversary) if units == "records" else 0)
    opening = f"Of 100 {units} in the training data,"
    if adversary.verdict == "leak":
        return (
            f"{opening} {_about(tpr)} can be recognised (between {math.floor(100 * tpr.low)} and "
            f"{_up(most)}) by {who}. Of 100 others, it wrongly accuses {_about(fpr)}."
        )
    doubt = " There may be more, since a premise is unmet." * bool(audit.unmet(adversary.name))
    return (
        f"{opening} up to {_up(most)} might still be recognised by {who}, with these attacks at "
        f"{rate(target)} false alarms.{doubt}"
    )


def plural(column: str | None) -> str:
    """`patient_id` gives patients."""
    words = [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column or "")]
    nouns = [word for word in words if word not in _MARKS]
    if (
        len(nouns) != 1
        or len(noun := str(nouns[0])) < _SHORTEST_NOUN
        or not (column or "").isascii()
    ):
        return "people or groups"
    if noun in _IRREGULAR or noun in _IRREGULAR.values() or re.search("[^su]s$", noun):
        return _IRREGULAR.get(noun, noun)
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")


def _highest(adversary: AdversaryResult) -> float:
    return max(tpr.high for each in adversary.tried if (tpr := each.rates[0].tpr))


def _about(share: Figure) -> str:
    return f"about {100 * share.value:.0f}" if share.value > 0.005 else "fewer than 1"


def _up(share: float) -> int:
    return math.ceil(round(100 * share, 6))
