"""Settles each premise for each adversary. A premise is open until something closes it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast, get_args

from cia_cli.base.errors import unknown_name
from cia_cli.base.names import comma_separated
from cia_cli.schema.documents.premises import Fact, Premise, PremiseName, Status
from cia_cli.schema.specs import ViewName

FACTS: dict[Fact, str] = {
    "model": "this is the very model that trained, with its inputs and labels as they were then",
    "members": "all of the members trained this very model, at the sites named",
    "non-members": "the non-members are drawn as the members were, and did not train it",
    "independence": "nobody is in both sets, or has several rows that are not kept together",
    "privacy": "the training had that epsilon, and its noise is secret",
    "no-base": "the model did not start from public weights",
}
# Of several answers to one premise, the first of these decides.
_PRECEDENCE: tuple[Status, ...] = ("failed", "open", "vouched", "known", "shown")


def checked_facts(vouch: str | Iterable[str]) -> frozenset[Fact]:
    facts = comma_separated(vouch)
    for fact in sorted(facts - FACTS.keys()):
        raise unknown_name("fact to vouch for", fact, FACTS)
    return cast(frozenset[Fact], facts)


def settled(
    answers: Sequence[Premise], adversaries: Sequence[ViewName], vouched: frozenset[Fact]
) -> list[Premise]:
    """A row for each answer that decides a premise, with the adversaries for whom it does."""
    # `privacy` is asked only where there is an epsilon, as a claim or as a limit.
    with_privacy = any(answer.name == "privacy" for answer in answers)
    rows: dict[Premise, list[ViewName]] = {}
    for name in get_args(PremiseName):
        for adversary in adversaries if with_privacy or name != "privacy" else ():
            for answer in _deciding(name, adversary, answers, vouched):
                rows.setdefault(answer, []).append(adversary)
    return [row.model_copy(update={"adversaries": tuple(names)}) for row, names in rows.items()]


def _deciding(
    name: PremiseName, adversary: ViewName, answers: Sequence[Premise], vouched: frozenset[Fact]
) -> Iterator[Premise]:
    own = [each for each in answers if each.name == name and adversary in each.adversaries]
    own = own or [Premise(name=name, status="open", cause="nothing shows that it holds")]
    own = list(dict.fromkeys(_with_vouching(each, vouched) for each in own))
    status = min((each.status for each in own), key=_PRECEDENCE.index)
    deciding = [each for each in own if each.status == status]
    yield from deciding[:1] if deciding[0].holds else deciding


def _with_vouching(answer: Premise, vouched: frozenset[Fact]) -> Premise:
    """Vouching closes an open premise, and never a failed one. No check can vouch."""
    fact = answer.vouch or (answer.name if answer.name in FACTS else None)
    changes: dict[str, Any] = {"adversaries": (), "vouch": None}
    if answer.status in ("open", "vouched"):
        changes |= {"status": "open", "vouch": fact}
        if fact in vouched:
            changes |= {"status": "vouched", "remedy": None}
            changes["cause"] = f"you state that {FACTS[fact]}"
        elif fact:
            opening = f"{answer.remedy} Or, if" if answer.remedy else "If"
            changes["remedy"] = f"{opening} {FACTS[fact]}, add --vouch {fact}."
    return answer.model_copy(update=changes)
