"""The one runner of attack plugins, and the checks on what they return."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import CiaError, is_full_disk
from cia_cli.base.progress import Listener, relaying_to
from cia_cli.schema.specs import Spec

T = TypeVar("T")
_REMEDY = "No figure can be given. Report it to the plugin's authors."


def checked(spec: Spec, returned: object, shape: tuple[int, ...]) -> Floats:
    """NaN would pass for "not flagged"."""
    try:
        values = np.asarray(returned, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise faulty(spec, f"{type(returned).__name__} where numbers were due") from error
    if values.shape != shape:
        raise faulty(spec, f"shape {values.shape} where {shape} was due")
    if np.isnan(values).any():
        raise faulty(spec, "NaN")
    return values


def run_plugin(spec: Spec, listener: Listener, code: Callable[..., T], *given: object) -> T:
    """`code(*given)`, which is the plugin's own. An error names it, but not a full disk."""
    try:
        with relaying_to(listener):
            return code(*given)
    except (Exception, SystemExit) as error:
        if isinstance(error, CiaError) or is_full_disk(error):
            raise
        raise CiaError(f"The {spec.noun()} '{spec.name}' failed: {error!r}.", _REMEDY) from error


def faulty(spec: Spec, returned: str) -> CiaError:
    return CiaError(f"The {spec.noun()} '{spec.name}' returned {returned}.", _REMEDY)
