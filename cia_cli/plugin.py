"""All that a plugin imports. The names needed to register one load no torch."""

from typing import TYPE_CHECKING

from cia_cli.base.errors import CiaError, InputError, NotApplicableError
from cia_cli.base.lazy import lazy_attributes
from cia_cli.base.settings import Options
from cia_cli.schema.documents.defences import Guarantee
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.specs import (
    ChainAttack,
    Defence,
    EmbeddingAttack,
    MembershipAttack,
    PropertyAttack,
    ReconstructionAttack,
    SourceAttack,
    Spec,
    T2IAttack,
    hookimpl,
)

__all__ = [
    "AttackContext",
    "ChainAttack",
    "ChainEvidence",
    "CiaError",
    "Defence",
    "EmbeddingAttack",
    "Flags",
    "Floats",
    "Guarantee",
    "Imprint",
    "InputError",
    "Inspection",
    "Ints",
    "Kind",
    "Learner",
    "Matching",
    "MembershipAttack",
    "NotApplicableError",
    "Observation",
    "ObserverContext",
    "Options",
    "Premise",
    "PropertyAttack",
    "PropertyContext",
    "PropertyEvidence",
    "Recipe",
    "ReconstructionAttack",
    "ReconstructionContext",
    "Records",
    "Round",
    "Safeguard",
    "Source",
    "SourceAttack",
    "Spec",
    "T2IAttack",
    "Tap",
    "Task",
    "Workload",
    "hookimpl",
    "layer_rule",
    "losses_and_norms",
    "share",
]

if TYPE_CHECKING:
    from cia_cli.base.arrays import Flags, Floats, Ints
    from cia_cli.checks.base import Inspection
    from cia_cli.core.records import Records
    from cia_cli.core.stream import Round
    from cia_cli.core.task import Task
    from cia_cli.kinds.base import Kind
    from cia_cli.models.imprint import Imprint
    from cia_cli.signals.gradients import losses_and_norms
    from cia_cli.signals.matching import Matching
    from cia_cli.signals.rules import layer_rule
    from cia_cli.signals.tap import Tap
    from cia_cli.sources.custom import Source
    from cia_cli.stats.intervals import share
    from cia_cli.threat.context import AttackContext, ChainEvidence
    from cia_cli.threat.observation import Observation
    from cia_cli.threat.observers import ObserverContext, PropertyContext, PropertyEvidence
    from cia_cli.threat.reconstruction import ReconstructionContext
    from cia_cli.training.defences import Learner, Safeguard, Workload
    from cia_cli.training.recipe import Recipe
else:
    __getattr__ = lazy_attributes(__file__)
