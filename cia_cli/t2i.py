"""Text-to-image membership from Python: the four commands, and what an attack plugin uses."""

from cia_cli.attacks.t2i_context import Context, Evidence, Query, Status
from cia_cli.diffusion.generation import generate
from cia_cli.diffusion.inversion import invert
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.testbed.build import make_testbed
from cia_cli.evaluation.t2i_calibrate import calibrate
from cia_cli.evaluation.t2i_evaluate import evaluate
from cia_cli.evaluation.t2i_infer import infer

__all__ = [
    "Context",
    "Evidence",
    "Query",
    "Status",
    "Target",
    "calibrate",
    "evaluate",
    "generate",
    "infer",
    "invert",
    "make_testbed",
]
