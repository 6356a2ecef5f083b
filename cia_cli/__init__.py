"""Audit what trained models give away about their training data.

The public API is the `__all__` of this module, and of `cia_cli.plugin`, `cia_cli.flower` and
`cia_cli.t2i`. Every other module is internal.
"""

from typing import TYPE_CHECKING

from cia_cli.base.errors import CiaError, InputError
from cia_cli.base.lazy import lazy_attributes
from cia_cli.base.version import __version__ as __version__

__all__ = [
    "CiaError",
    "InputError",
    "Recorder",
    "attack_attribute",
    "attack_chain",
    "attack_custom",
    "attack_embedding",
    "attack_mia",
    "attack_property",
    "attack_reconstruct",
    "attack_secrets",
    "attack_sia",
    "audit",
    "canaries",
    "compare",
    "load_plugin",
    "report",
    "sweep",
    "train",
]

if TYPE_CHECKING:
    from cia_cli.recording.recorder import Recorder
    from cia_cli.schema.registry import load_plugin
    from cia_cli.workflows.attack import attack_chain, attack_custom, attack_mia, attack_sia
    from cia_cli.workflows.audit import audit
    from cia_cli.workflows.canaries import canaries
    from cia_cli.workflows.compare import compare
    from cia_cli.workflows.participant import attack_embedding, attack_property
    from cia_cli.workflows.recover import attack_attribute, attack_reconstruct, attack_secrets
    from cia_cli.workflows.report import report
    from cia_cli.workflows.sweep import sweep
    from cia_cli.workflows.train import train
else:
    __getattr__ = lazy_attributes(__file__)
