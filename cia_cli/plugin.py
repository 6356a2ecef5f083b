"""All that a plugin imports. The names needed to register one load no torch."""

from typing import TYPE_CHECKING

from cia_cli.errors import CiaError, InputError
from cia_cli.hookspecs import ChainAttack, MembershipAttack, SourceAttack, T2IAttack, hookimpl
from cia_cli.lazy import lazy_attributes
from cia_cli.settings import Options

__all__ = [
    "AttackContext",
    "ChainAttack",
    "ChainEvidence",
    "CiaError",
    "Floats",
    "InputError",
    "Ints",
    "MembershipAttack",
    "Options",
    "Records",
    "SourceAttack",
    "T2IAttack",
    "hookimpl",
]

if TYPE_CHECKING:
    from cia_cli.arrays import Floats, Ints
    from cia_cli.attacks.context import AttackContext, ChainEvidence
    from cia_cli.data.records import Records
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "AttackContext": "cia_cli.attacks.context",
            "ChainEvidence": "cia_cli.attacks.context",
            "Floats": "cia_cli.arrays",
            "Ints": "cia_cli.arrays",
            "Records": "cia_cli.data.records",
        },
    )
