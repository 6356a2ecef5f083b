"""All that a plugin imports. The names needed to register one load no torch."""

from typing import TYPE_CHECKING

from cia_cli.documents.defences import Guarantee
from cia_cli.errors import CiaError, InputError, NotApplicableError
from cia_cli.hookspecs import (
    ChainAttack,
    Defence,
    EmbeddingAttack,
    MembershipAttack,
    PropertyAttack,
    SourceAttack,
    T2IAttack,
    hookimpl,
)
from cia_cli.lazy import lazy_attributes
from cia_cli.settings import Options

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
    from cia_cli.arrays import Floats, Ints
    from cia_cli.attacks.context import AttackContext, ChainEvidence
    from cia_cli.data.records import Records
    from cia_cli.eavesdropping.contexts import ObserverContext, PropertyContext, PropertyEvidence
    from cia_cli.eavesdropping.observation import Observation
    from cia_cli.federation.stream import Round
    from cia_cli.signals.gradients import losses_and_norms
    from cia_cli.training.safeguard import Learner, Safeguard, Workload
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "AttackContext": "cia_cli.attacks.context",
            "ChainEvidence": "cia_cli.attacks.context",
            "Floats": "cia_cli.arrays",
            "Ints": "cia_cli.arrays",
            "Learner": "cia_cli.training.safeguard",
            "Observation": "cia_cli.eavesdropping.observation",
            "ObserverContext": "cia_cli.eavesdropping.contexts",
            "PropertyContext": "cia_cli.eavesdropping.contexts",
            "PropertyEvidence": "cia_cli.eavesdropping.contexts",
            "Records": "cia_cli.data.records",
            "Round": "cia_cli.federation.stream",
            "Safeguard": "cia_cli.training.safeguard",
            "Workload": "cia_cli.training.safeguard",
            "losses_and_norms": "cia_cli.signals.gradients",
        },
    )
