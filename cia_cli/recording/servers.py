"""What the recorders for Flower and NVFlare share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from cia_cli.recording.recorder import Recorder

# Only words that say where it was measured. Others, as in top5_acc, make it another figure.
_WHERE = (
    "test|eval|evaluate|evaluation|val|valid|validation|global|server|central|centralised|"
    "centralized|federated|distributed|aggregated|agg|avg|average|overall|model|top1"
)
_ACCURACY = re.compile(f"({_WHERE})*acc(uracy)?({_WHERE}|1)*")


def note_accuracy(recorder: Recorder, metrics: Mapping[str, Any] | None) -> bool:
    """Reports the plain accuracy, a share or a percentage, if one of the `metrics` is that."""
    with looking_on(recorder):
        found = [
            value
            for name, value in (metrics or {}).items()
            if _ACCURACY.fullmatch(re.sub(r"[\W_]", "", name.lower()))
        ]
        if len(found) == 1 and isinstance(found[0], Real):
            value = float(found[0])
            recorder.report_accuracy(value / 100 if value > 1 else value)
            return True
    return False


@contextmanager
def looking_on(recorder: Recorder) -> Iterator[None]:
    """A failure in the block is written down, and does not reach the server."""
    try:
        yield
    except Exception as error:
        recorder.note_problem(f"Part of a round is not recorded: {error!r}.")
