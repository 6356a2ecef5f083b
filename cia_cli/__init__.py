"""Audit what trained models give away about their training data.

The public API is the `__all__` of this module, of `cia_cli.plugin` and of `cia_cli.t2i`.
Every other module is internal.
"""

from typing import TYPE_CHECKING

from cia_cli.errors import CiaError, InputError
from cia_cli.lazy import lazy_attributes

__version__ = "0.1.0"
__all__ = [
    "CiaError",
    "InputError",
    "attack_chain",
    "attack_mia",
    "attack_sia",
    "audit",
    "report",
    "sweep",
    "train",
]

if TYPE_CHECKING:
    from cia_cli.attacks.chain import attack_chain
    from cia_cli.attacks.membership import attack_mia
    from cia_cli.attacks.source import attack_sia
    from cia_cli.auditing.audit import audit
    from cia_cli.auditing.stored import report
    from cia_cli.auditing.sweep import sweep
    from cia_cli.federation.train import train
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "attack_chain": "cia_cli.attacks.chain",
            "attack_mia": "cia_cli.attacks.membership",
            "attack_sia": "cia_cli.attacks.source",
            "audit": "cia_cli.auditing.audit",
            "report": "cia_cli.auditing.stored",
            "sweep": "cia_cli.auditing.sweep",
            "train": "cia_cli.federation.train",
        },
    )
