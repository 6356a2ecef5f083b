"""Checks what a plugin returned, before any figure is made of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import CiaError, is_full_disk
from cia_cli.schema.specs import Spec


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


@contextmanager
def blamed_on(spec: Spec) -> Iterator[None]:
    """Names the plugin whose code raises. A full disk is no fault of its own."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, CiaError) or is_full_disk(error):
            raise
        raise CiaError(
            f"The {spec.noun()} '{spec.name}' failed: {error!r}.",
            "No figure can be given. Report it to the plugin's authors.",
        ) from error


def faulty(spec: Spec, returned: str) -> CiaError:
    return CiaError(
        f"The {spec.kind} attack '{spec.name}' returned {returned}.",
        "No figure can be given. Report it to the plugin's authors.",
    )
