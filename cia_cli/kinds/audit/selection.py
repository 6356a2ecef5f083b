"""Runs every attack that applies to a run, and notes why the others did not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cia_cli.base.errors import (
    CiaError,
    DivergenceError,
    InputError,
    NotApplicableError,
    WorkerError,
    unknown_name,
)
from cia_cli.kinds.audit.effort import QUICK_ATTACKS, is_too_dear
from cia_cli.kinds.base import kinds
from cia_cli.kinds.streaming import StreamingKind
from cia_cli.schema.documents.audit import AnyAttack, Skipped
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, PropertyAttack, SourceAttack, Spec
from cia_cli.sources.run_case import RunCase

_FIRST = (MembershipAttack, SourceAttack, PropertyAttack, Spec)


@dataclass(frozen=True)
class Selection:
    """`--only` and `--skip`. A name covers the membership and the source attack that bear it."""

    only: frozenset[str]
    skip: frozenset[str]
    quick: bool = False
    as_stored: bool = False
    """Whether an earlier version's conclusions will do, where new ones would take a training."""

    @classmethod
    def named(
        cls, only: str | Sequence[str], skip: str | Sequence[str], quick: bool = False
    ) -> "Selection":
        known = {name for spec in audit_specs() for name in _names_of(spec)}
        selection = cls(_names(only), _names(skip), quick)
        for name in sorted((selection.only | selection.skip) - known):
            raise unknown_name("attack", name, known)
        if all(spec.kind == "source" for spec in selection.chosen):
            raise InputError("No membership attack is left to run.", "Change --only or --skip.")
        return selection

    def excludes(self, spec: Spec, case: RunCase | None = None) -> str | None:
        if case and not self.only and is_too_dear(spec, case):
            return "left out for a language model, to save time (--only runs it)"
        if _names_of(spec) & self.skip:
            return "left out by --skip"
        if self.quick and not self.only and spec.name not in QUICK_ATTACKS:
            return "left out by --quick"
        return "not among --only" if self.only and not _names_of(spec) & self.only else None

    @property
    def chosen(self) -> list[Spec]:
        return [spec for spec in audit_specs() if not self.excludes(spec)]


@dataclass(frozen=True, eq=False)
class Outcome:
    spec: Any
    answer: Any
    """Scores are indexed by the data set's rows."""
    documents: Sequence[AnyAttack]


@dataclass
class Attempts:
    case: RunCase
    selection: Selection
    outcomes: list[Outcome] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    not_applicable: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.skipped += [
            Skipped(name="", kind="plugin", view=None, reason=problem, failed=True)
            for problem in installed().problems
        ]

    def attempt(self, spec: Spec) -> bool:
        case, kind, applies, failed = self.case, kinds()[spec.kind], False, False
        gap = False
        try:
            kind.require(case, spec)
            applies, reason = True, self.selection.excludes(spec, case) or case.obstacle(spec.view)
            if reason is None:
                if self.selection.as_stored and isinstance(kind, StreamingKind):
                    spec = kind.as_stored(case, spec)
                answer = kind.call(case, spec)
                documents = kind.judge(case.seen_by(spec), spec, answer)
                self.outcomes.append(Outcome(spec, answer, documents))
                return True
        except NotApplicableError as error:
            reason, gap = error.cause, applies
        except Exception as error:
            # A damaged run or a full disk is no fault of this attack's.
            if isinstance(error, InputError | OSError | WorkerError) and not isinstance(
                error, DivergenceError
            ):
                raise
            reason, failed = str(error) if isinstance(error, CiaError) else repr(error), True
        about = {"name": spec.name, "kind": spec.kind, "view": spec.view}
        listing = self.skipped if applies or failed else self.not_applicable
        listing.append(Skipped(**about, reason=reason, failed=failed, gap=gap))
        return False

    @property
    def documents(self) -> list[AnyAttack]:
        return [document for outcome in self.outcomes for document in outcome.documents]


def audit_specs() -> list[Spec]:
    specs = (
        spec for spec in installed().specs if (kind := kinds().get(spec.kind)) and kind.audited
    )
    return sorted(specs, key=lambda spec: [isinstance(spec, kind) for kind in _FIRST].index(True))


def _names_of(spec: Spec) -> set[str]:
    """A kind's name stands for all its attacks, except for the two that an audit is about."""
    return {spec.name} | ({spec.kind} - {"membership", "source"})


def _names(given: str | Sequence[str]) -> frozenset[str]:
    words = [given] if isinstance(given, str) else given
    return frozenset(name.strip() for word in words for name in word.split(","))
