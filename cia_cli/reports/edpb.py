"""The five kinds of test in paragraph 55 of the EDPB's Opinion 28/2024, and what became of each."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cia_cli.reports import wording
from cia_cli.reports.people import leak_as_people
from cia_cli.reports.recovery import account
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.documents.recovery import AttributeDocument, ExtractionDocument, SecretsDocument
from cia_cli.schema.documents.signing import FollowUp
from cia_cli.verdict.commands import Commands

_SECRET = "My PIN is ######"
_NO_TEXT = "cia has this test only for a model that writes text, and this one does not."
_OLDER = "This audit is from an earlier release. A new one says whether the test applies."


@dataclass(frozen=True)
class Result:
    outcome: str
    words: str
    command: str | None = None
    """That which would run the test."""
    about: str = ""
    """Which part of the kind it is, if there are several."""


def results(audit: AuditDocument, commands: Commands) -> dict[str, list[Result]]:
    facts = audit.follow_up
    attributes = _found(audit, AttributeDocument) or [_attribute(facts, commands)]
    return {
        "Attribute and membership inference": [
            replace(_membership(audit, commands), about="Membership"),
            *(replace(each, about="Attributes") for each in attributes),
        ],
        "Exfiltration": _found(audit, SecretsDocument) or [_secrets(facts, commands)],
        "Regurgitation": _found(audit, ExtractionDocument)
        or [_not_run(_NO_TEXT if facts else _OLDER)],
        "Model inversion": [
            _not_run("cia has no attack that rebuilds inputs from the finished model alone.")
        ],
        "Reconstruction": [_reconstruction(facts, commands)],
    }


def _not_run(why: str, command: str | None = None) -> Result:
    return Result("not run", why, command)


def _found(audit: AuditDocument, kind: type) -> list[Result]:
    withheld = any(each.withheld for each in audit.adversaries)
    found = []
    for document in (each for each in audit.recoveries if isinstance(each, kind)):
        said = account(document)
        outcome = ("withheld" if withheld else "leak found") if said.leak else "no leak found"
        if isinstance(document, ExtractionDocument) and not document.extraction.members:
            outcome = "could not see"
        found.append(Result(outcome, said.finding))
    return found


def _membership(audit: AuditDocument, commands: Commands) -> Result:
    if not (tested := [each for each in audit.adversaries if each.strongest]):
        return _not_run("No membership attack was among those that ran.", commands.audit())
    outcomes = dict.fromkeys(_membership_outcomes(audit))
    order = ("leak found", "withheld", "could not see", "no leak found")
    words = leak_as_people(audit) or wording.finding(tested[-1])
    return Result(next(each for each in order if each in outcomes), words)


def _membership_outcomes(audit: AuditDocument) -> Iterator[str]:
    """An adversary's verdict may rest on an attack of another kind."""
    for each in (each for each in audit.adversaries if each.strongest):
        by_another = each.verdict == "leak" and not wording.on_records(each)
        yield "no leak found" if by_another else wording.outcome(each)


def _attribute(facts: FollowUp | None, commands: Commands) -> Result:
    if facts is None:
        return _not_run(_OLDER)
    if facts.sensitive:
        why = "No column was named as sensitive. This tries the label:"
        return _not_run(why, commands.audit("--sensitive", facts.sensitive))
    if facts.source in ("predictions", "estimator"):
        return _not_run("It has to run the model, and the audit had only its outputs.")
    return _not_run("It needs a column of a table or a label that has few values. None was named.")


def _secrets(facts: FollowUp | None, commands: Commands) -> Result:
    if not (facts and facts.writes_text):
        return _not_run(_NO_TEXT if facts else _OLDER)
    if facts.source == "simulated":
        planting = commands.train("secrets", "--canaries", "20", "--secret", _SECRET)
        return _not_run("No secrets were planted. This trains again with some:", planting)
    made = ("cia", "canaries", "--secret", _SECRET, "--count", "40")
    why = "No secrets were planted. This writes some to add to your training:"
    return _not_run(why, shlex.join((*made, "--out", commands.named("secrets"))))


def _reconstruction(facts: FollowUp | None, commands: Commands) -> Result:
    if not (facts and facts.reconstruction):
        return _not_run((facts and facts.no_reconstruction) or _OLDER)
    why = "It is slow, and so is no part of an audit. Attach what this prints:"
    return _not_run(why, commands.attack("reconstruct", *facts.reconstruction))
