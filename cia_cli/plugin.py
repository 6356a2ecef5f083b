"""All that a plugin imports. The names needed to register one load no torch."""

from typing import TYPE_CHECKING

from cia_cli.base.errors import CiaError, InputError, NotApplicableError
from cia_cli.base.lazy import lazy_attributes
from cia_cli.base.settings import Options
from cia_cli.schema.documents.defences import Guarantee
from cia_cli.schema.specs import (
    ChainAttack,
    Defence,
    EmbeddingAttack,
    MembershipAttack,
    PropertyAttack,
    SourceAttack,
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
    "Floats",
    "Guarantee",
    "InputError",
    "Ints",
    "Learner",
    "MembershipAttack",
    "NotApplicableError",
    "Observation",
    "ObserverContext",
    "Options",
    "PropertyAttack",
    "PropertyContext",
    "PropertyEvidence",
    "Records",
    "Round",
    "Safeguard",
    "SourceAttack",
    "T2IAttack",
    "Workload",
    "hookimpl",
    "losses_and_norms",
]

if TYPE_CHECKING:
    from cia_cli.base.arrays import Floats, Ints
    from cia_cli.core.records import Records
    from cia_cli.core.stream import Round
    from cia_cli.signals.gradients import losses_and_norms
    from cia_cli.threat.context import AttackContext, ChainEvidence
    from cia_cli.threat.observation import Observation
    from cia_cli.threat.observers import ObserverContext, PropertyContext, PropertyEvidence
    from cia_cli.training.safeguard import Learner, Safeguard, Workload
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "AttackContext": "cia_cli.threat.context",
            "ChainEvidence": "cia_cli.threat.context",
            "Floats": "cia_cli.base.arrays",
            "Ints": "cia_cli.base.arrays",
            "Learner": "cia_cli.training.safeguard",
            "Observation": "cia_cli.threat.observation",
            "ObserverContext": "cia_cli.threat.observers",
            "PropertyContext": "cia_cli.threat.observers",
            "PropertyEvidence": "cia_cli.threat.observers",
            "Records": "cia_cli.core.records",
            "Round": "cia_cli.core.stream",
            "Safeguard": "cia_cli.training.safeguard",
            "Workload": "cia_cli.training.safeguard",
            "losses_and_norms": "cia_cli.signals.gradients",
        },
    )
