"""Audit what trained models give away about their training data.

The public API is the `__all__` of this module, and of `cia_cli.plugin`, `cia_cli.flower`,
`cia_cli.nvflare`, `cia_cli.trainer` and `cia_cli.t2i`. Every other module is internal.
"""

from typing import TYPE_CHECKING

from cia_cli.base.errors import CiaError as CiaError
from cia_cli.base.errors import InputError as InputError
from cia_cli.base.lazy import exported_names, lazy_attributes
from cia_cli.base.version import __version__ as __version__

if TYPE_CHECKING:
    from cia_cli.recording.recorder import Recorder as Recorder
    from cia_cli.schema.registry import load_plugin as load_plugin
    from cia_cli.workflows.attack import attack_chain as attack_chain
    from cia_cli.workflows.attack import attack_custom as attack_custom
    from cia_cli.workflows.attack import attack_mia as attack_mia
    from cia_cli.workflows.attack import attack_sia as attack_sia
    from cia_cli.workflows.audit import audit as audit
    from cia_cli.workflows.canaries import canaries as canaries
    from cia_cli.workflows.compare import compare as compare
    from cia_cli.workflows.participant import attack_embedding as attack_embedding
    from cia_cli.workflows.participant import attack_property as attack_property
    from cia_cli.workflows.protect.search import protect as protect
    from cia_cli.workflows.recover import attack_attribute as attack_attribute
    from cia_cli.workflows.recover import attack_extract as attack_extract
    from cia_cli.workflows.recover import attack_reconstruct as attack_reconstruct
    from cia_cli.workflows.recover import attack_secrets as attack_secrets
    from cia_cli.workflows.report import report as report
    from cia_cli.workflows.sweep import sweep as sweep
    from cia_cli.workflows.train import train as train
else:
    __all__, __getattr__ = exported_names(__file__), lazy_attributes(__file__)
