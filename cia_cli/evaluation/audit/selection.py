"""Runs every attack that applies to a run, and notes why the others did not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import (
    CiaError,
    DivergenceError,
    InputError,
    NotApplicableError,
    WorkerError,
    unknown_name,
)
from cia_cli.core.truth import Role
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.seat import Listening
from cia_cli.schema.documents.audit import Skipped
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, PropertyAttack, SourceAttack, Spec

T = TypeVar("T")
SpecT = TypeVar("SpecT", MembershipAttack, SourceAttack)


@dataclass(frozen=True)
class Choice:
    """`--only` and `--skip`. A name covers the membership and the source attack that bear it."""

    only: frozenset[str]
    skip: frozenset[str]

    @classmethod
    def named(cls, only: str | Sequence[str], skip: str | Sequence[str]) -> "Choice":
        known = {name for spec in audit_specs() for name in _names_of(spec)}
        choice = cls(_names(only), _names(skip))
        for name in sorted((choice.only | choice.skip) - known):
            raise unknown_name("attack", name, known)
        if all(choice.excludes(s) for s in audit_specs() if not isinstance(s, SourceAttack)):
            raise InputError("No membership attack is left to run.", "Change --only or --skip.")
        return choice

    def excludes(self, spec: Spec) -> str | None:
        if _names_of(spec) & self.skip:
            return "left out by --skip"
        return "not among --only" if self.only and not _names_of(spec) & self.only else None

    @property
    def listening(self) -> list[Listening]:
        return [s for s in audit_specs() if isinstance(s, Listening) and not self.excludes(s)]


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
    not_applicable: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.skipped += [
            Skipped(name="", kind="plugin", view=None, reason=problem, failed=True)
            for problem in installed().problems
        ]

    def run(self, spec: SpecT) -> Scored[SpecT] | None:
        # All kinds score the same records, so they share their cached signals.
        roles: tuple[Role, ...] = ("evaluate", "calibrate", "select", "unknown")
        return self.attempt(spec, lambda: Scored(spec, self.target.scores_by_row(spec, *roles)))

    def attempt(self, spec: Spec, attack: Callable[[], T]) -> T | None:
        applies, failed = False, False
        try:
            if isinstance(spec, Listening):
                self.target.seat.require(spec)
            applies, reason = True, self.choice.excludes(spec) or self.target.obstacle(spec.view)
            if reason is None:
                return attack()
        except NotApplicableError as error:
            reason = error.cause
        except Exception as error:
            # A damaged run or a full disk is no fault of this attack's.
            if isinstance(error, InputError | OSError | WorkerError) and not isinstance(
                error, DivergenceError
            ):
                raise
            reason, failed = str(error) if isinstance(error, CiaError) else repr(error), True
        about = {"name": spec.name, "kind": spec.kind, "view": spec.view}
        listing = self.skipped if applies or failed else self.not_applicable
        listing.append(Skipped(**about, reason=reason, failed=failed))
        return None


def audit_specs() -> list[MembershipAttack | SourceAttack | PropertyAttack]:
    kinds = (MembershipAttack, SourceAttack, PropertyAttack)
    return [spec for kind in kinds for spec in installed().specs if isinstance(spec, kind)]


def _names_of(spec: Spec) -> set[str]:
    return {spec.name, spec.kind} if isinstance(spec, Listening) else {spec.name}


def _names(given: str | Sequence[str]) -> frozenset[str]:
    words = [given] if isinstance(given, str) else given
    return frozenset(name.strip() for word in words for name in word.split(","))
