"""Audit what trained models give away about their training data.

The public API is the `__all__` of this module, and of `cia_cli.plugin`, `cia_cli.flower` and
`cia_cli.t2i`. Every other module is internal.
"""

from typing import TYPE_CHECKING

from cia_cli.errors import CiaError, InputError
from cia_cli.lazy import lazy_attributes

__version__ = "0.1.0"
__all__ = [
    "CiaError",
    "InputError",
    "Recorder",
    "attack_chain",
    "attack_embedding",
    "attack_mia",
    "attack_property",
    "attack_sia",
    "audit",
    "load_plugin",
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
    from cia_cli.eavesdropping.embedding import attack_embedding
    from cia_cli.eavesdropping.property import attack_property
    from cia_cli.federation.train import train
    from cia_cli.recording.recorder import Recorder
    from cia_cli.registry import load_plugin
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Recorder": "cia_cli.recording.recorder",
            "attack_chain": "cia_cli.attacks.chain",
            "attack_mia": "cia_cli.attacks.membership",
            "attack_embedding": "cia_cli.eavesdropping.embedding",
            "attack_property": "cia_cli.eavesdropping.property",
            "attack_sia": "cia_cli.attacks.source",
            "audit": "cia_cli.auditing.audit",
            "load_plugin": "cia_cli.registry",
            "report": "cia_cli.auditing.stored",
            "sweep": "cia_cli.auditing.sweep",
            "train": "cia_cli.federation.train",
        },
    )
