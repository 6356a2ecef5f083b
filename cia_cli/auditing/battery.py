"""Runs every attack that applies to a run, and notes why the others did not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cia_cli.arrays import Floats
from cia_cli.attacks.target import Target
from cia_cli.documents.audit import Skipped
from cia_cli.errors import (
    CiaError,
    DivergenceError,
    InputError,
    NotApplicableError,
    unknown_name,
)
from cia_cli.hookspecs import MembershipAttack, SourceAttack
from cia_cli.registry import installed

SpecT = TypeVar("SpecT", MembershipAttack, SourceAttack)


@dataclass(frozen=True)
class Choice:
    """`--only` and `--skip`. A name covers the membership and the source attack that bear it."""

    only: frozenset[str]
    skip: frozenset[str]

    @classmethod
    def named(cls, only: str | Sequence[str], skip: str | Sequence[str]) -> "Choice":
        known = {*installed().of_kind(MembershipAttack), *installed().of_kind(SourceAttack)}
        choice = cls(_names(only), _names(skip))
        for name in sorted((choice.only | choice.skip) - known):
            raise unknown_name("attack", name, known)
        if all(map(choice.excludes, installed().of_kind(MembershipAttack))):
            raise InputError("No membership attack is left to run.", "Change --only or --skip.")
        return choice

    def excludes(self, name: str) -> str | None:
        if name in self.skip:
            return "left out by --skip"
        return "not among --only" if self.only and name not in self.only else None


@dataclass(frozen=True, eq=False)
class Scored(Generic[SpecT]):
    spec: SpecT
    scores: Floats
    """Indexed by the data set's rows."""


@dataclass
class Battery:
    target: Target
    choice: Choice
    skipped: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.skipped += [
            Skipped(name="", kind="plugin", view=None, reason=problem, failed=True)
            for problem in installed().problems
        ]

    def run(self, spec: SpecT) -> Scored[SpecT] | None:
        reason = self.choice.excludes(spec.name) or self.target.obstacle(spec.view)
        failed = False
        try:
            if reason is None:
                # All kinds score the same records, so they share their cached signals.
                scores = self.target.scores_by_row(spec, "evaluate", "calibrate", "select")
                return Scored(spec, scores)
        except NotApplicableError as error:
            reason = error.cause
        except Exception as error:
            # A damaged run or a full disk is no fault of this attack's.
            if isinstance(error, InputError | OSError) and not isinstance(error, DivergenceError):
                raise
            reason, failed = str(error) if isinstance(error, CiaError) else repr(error), True
        self.skipped.append(
            Skipped(name=spec.name, kind=spec.kind, view=spec.view, reason=reason, failed=failed)
        )
        return None


def _names(given: str | Sequence[str]) -> frozenset[str]:
    words = [given] if isinstance(given, str) else given
    return frozenset(name.strip() for word in words for name in word.split(","))
