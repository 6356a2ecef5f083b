"""A check looks at a case and its figures, and yields its answers to one premise."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module

from cia_cli import checks
from cia_cli.base.errors import WorkerError
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Findings
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Reading, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.limits import Limit


@dataclass(frozen=True)
class Inspection:
    """What a check is given. Unlike an attack it sees the truth, such as `case.truth.member`."""

    case: RunCase
    findings: Findings
    """The audit's figures. They have no premises and no verdict yet."""
    assessments: Sequence[Assessment]
    """The attacks' scores, for each adversary that was tested. The widest view is last."""
    limits: Sequence[Limit]
    """Those of --fail-above, each with its `name`, `adversary`, `rate` and `value`."""

    @property
    def tested(self) -> list[AdversaryResult]:
        """The adversaries that have a figure."""
        return [a for a in self.findings.adversaries if a.tried or a.property_auc]

    def limits_on(self, adversary: ViewName) -> list[Limit]:
        """The limits on the `adversary` of that name."""
        return [limit for limit in self.limits if limit.adversary == adversary]

    def is_about_property(self, adversary: ViewName) -> bool:
        """Whether that `adversary` is judged on a property alone, and on no records."""
        fields = {limit.field for limit in self.limits_on(adversary)}
        return fields == {"property"} if fields else not self.findings.adversary(adversary).tried

    @property
    def lowest_rate(self) -> float:
        return min((limit.rate for limit in self.limits if limit.rate), default=RATES[0])


Check = Callable[[Inspection], Iterable[Premise]]
_BUILT_IN: dict[Check, Reading] = {}


def check(reads: Reading = "outputs") -> Callable[[Check], Check]:
    """Registers a check of this package. One that `reads` weights is not run on predictions."""

    def register(function: Check) -> Check:
        _BUILT_IN[function] = reads
        return function

    return register


def answers(inspection: Inspection) -> Iterator[Premise]:
    """Those of the source, of every check in this package, and of the plugins' checks."""
    yield from inspection.case.premises
    for module in pkgutil.iter_modules(checks.__path__, f"{checks.__name__}."):
        import_module(module.name)
    own = (each for each, reads in _BUILT_IN.items() if reads in inspection.case.offers)
    for function in (*sorted(own, key=lambda each: each.__module__), *installed().checks):
        try:
            yield from map(Premise.model_validate, function(inspection))
        except (OSError, WorkerError):
            raise
        except Exception as error:
            # The figures are sound without it, so the audit goes on, and no gate passes.
            cause = f"the check {getattr(function, '__name__', function)} failed with {error!r}"
            failed = Premise.of("power", "failed", cause, "Report it to the check's authors.")
            yield failed
            if any(limit.field == "epsilon" for limit in inspection.limits):
                yield failed.model_copy(update={"name": "privacy"})
