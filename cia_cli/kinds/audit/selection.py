"""Runs every attack that applies to a run, and notes why the others did not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from cia_cli.base import errors
from cia_cli.base.names import comma_separated
from cia_cli.base.progress import Partial, track
from cia_cli.kinds.audit.effort import can_be_spared, is_too_dear, settles, turn
from cia_cli.kinds.base import Kind, kinds
from cia_cli.kinds.streaming import StreamingKind
from cia_cli.schema.documents.audit import AnyAttack, Skipped
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, PropertyAttack, SourceAttack, Spec
from cia_cli.sources.case import is_by_each_participant, reads_change
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.limits import Limit

_FIRST = (MembershipAttack, SourceAttack, PropertyAttack, Spec)
_Names = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """`--only` and `--skip`. A name covers the membership and the source attack that bear it."""

    only: frozenset[str]
    skip: frozenset[str]
    quick: bool = False
    as_stored: bool = False
    """Whether an earlier version's conclusions will do, where new ones would take a training."""

    @classmethod
    def named(cls, only: _Names, skip: _Names, quick: bool = False) -> Self:
        known = {name for spec in audit_specs() for name in _names_of(spec)}
        selection = cls(comma_separated(only), comma_separated(skip), quick)
        for name in sorted((selection.only | selection.skip) - known):
            raise errors.unknown_name("attack", name, known)
        if all(spec.kind == "source" for spec in selection.chosen):
            cause = "No membership attack is left to run."
            raise errors.InputError(cause, "Change --only or --skip.")
        return selection

    def excludes(self, spec: Spec, case: RunCase | None = None) -> Skipped | None:
        if case and not self.only and is_too_dear(spec, case):
            reason = "left out for a language model, to save time (--only runs it)"
            return _skipped(spec, "cost", reason)
        if _names_of(spec) & self.skip:
            return _skipped(spec, "choice", "left out by --skip")
        if self.quick and not self.only and spec.cost != "low":
            return _skipped(spec, "choice", "left out by --quick")
        if self.only and not _names_of(spec) & self.only:
            return _skipped(spec, "choice", "not among --only")
        return None

    @property
    def chosen(self) -> list[Spec]:
        return [spec for spec in audit_specs() if not self.excludes(spec)]


@dataclass(frozen=True, eq=False)
class Outcome:
    spec: Any
    answer: Any
    """Scores are indexed by the data set's rows."""
    documents: Sequence[AnyAttack]
    case: RunCase
    """As the attack is scored on it."""

    @property
    def participant(self) -> str | None:
        """The client that made it, if it is one of the attacks that each participant makes."""
        return self.case.participant if is_by_each_participant(self.spec) else None

    @cached_property
    def p_value(self) -> float:
        """Of a membership attack: the chance of such scores without any leak."""
        rows = self.case.rows("evaluate", "calibrate", "select")
        return self.case.chance_of(self.answer[rows], rows)


@dataclass
class Attempts:
    case: RunCase
    selection: Selection
    limits: Sequence[Limit] = ()
    outcomes: list[Outcome] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    not_applicable: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.skipped += [
            Skipped(name="", kind="plugin", view=None, reason=problem, failed=True, why="failed")
            for problem in installed().problems
        ]

    def attempt_all(self) -> None:
        """They run in the order that wastes no work, and are then listed in the usual one."""
        specs, case = audit_specs(), self.case
        place = {(spec.kind, spec.name): n for n, spec in enumerate(specs)}
        for spec in track(sorted(specs, key=turn), "Attacks", len(specs), case.listener):
            if self._attempt(spec):
                case.listener(Partial(tuple(self.documents(case.participant))))
        self.outcomes.sort(key=lambda each: place[each.spec.kind, each.spec.name])
        for listing in (self.skipped, self.not_applicable):
            listing.sort(key=lambda each: place.get((each.kind, each.name), -1))

    def _attempt(self, spec: Spec) -> bool:
        """Whether the attack ran."""
        kind, listing = kinds()[spec.kind], self.not_applicable
        try:
            kind.require(self.case, spec)
            listing, obstacle = self.skipped, self.case.obstacle(spec.view)
            skipped = _skipped(spec, "run", obstacle) if obstacle else None
            skipped = skipped or self.selection.excludes(spec, self.case) or self._needless(spec)
            if not skipped:
                self.outcomes += list(self._outcomes(kind, spec))
                return True
        except errors.NotApplicableError as error:
            skipped = _skipped(spec, "gap" if listing is self.skipped else "run", error.cause)
        except Exception as error:
            # A damaged run or a full disk is no fault of this attack's.
            from_outside = isinstance(error, errors.InputError | OSError | errors.WorkerError)
            if from_outside and not isinstance(error, errors.DivergenceError):
                raise
            reason = str(error) if isinstance(error, errors.CiaError) else repr(error)
            listing, skipped = self.skipped, _skipped(spec, "failed", reason)
        listing.append(skipped)
        return False

    def documents(self, participant: str) -> list[AnyAttack]:
        theirs = (each for each in self.outcomes if each.participant in (None, participant))
        return [document for outcome in theirs for document in outcome.documents]

    def _needless(self, spec: Spec) -> Skipped | None:
        """Shadows may take hours, and cannot undo what cheaper attacks have shown."""
        if self.selection.only or not can_be_spared(spec, self.case):
            return None
        found = [each.documents[0] for each in self.outcomes if each.documents]
        if not settles(found, self.limits):
            return None
        reason = "left out, since cheaper attacks have settled the verdict (--only runs it)"
        return _skipped(spec, "cost", reason)

    def _outcomes(self, kind: Kind[Any], wanted: Spec) -> Iterator[Outcome]:
        for case in self.case.cases_for(wanted):
            spec: Spec | None = wanted
            if self.selection.as_stored and isinstance(kind, StreamingKind):
                spec = kind.as_stored(case, wanted) or (wanted if case is self.case else None)
            if spec:
                answer, seen = kind.call(case, spec), case.seen_by(spec)
                yield Outcome(spec, answer, kind.judge(seen, spec, answer), seen)


def _skipped(spec: Spec, why: Any, reason: str) -> Skipped:
    about = {"name": spec.name, "kind": spec.kind, "view": spec.view}
    return Skipped(**about, reason=reason, failed=why == "failed", why=why)


def audit_specs() -> list[Spec]:
    audited = {name for name, kind in kinds().items() if kind.audited}
    specs = (spec for spec in installed().specs if spec.kind in audited)

    def place(spec: Spec) -> tuple[int, bool]:
        return [isinstance(spec, kind) for kind in _FIRST].index(True), not reads_change(spec)

    return sorted(specs, key=place)


def _names_of(spec: Spec) -> set[str]:
    """A kind's name stands for all its attacks, except for the two that an audit is about."""
    return {spec.name} | ({spec.kind} - {"membership", "source"})
