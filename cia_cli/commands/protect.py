"""`cia protect`."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.base.errors import GateError, InputError
from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import REQUIRED, Invocation, argument, takes

app = typer.Typer()

_RUN = typer.Argument(help="A simulated run, a recording or a fine-tune. Default: the newest.")
_LIMIT = "What must hold, as in server.tpr=0.1, epsilon=8 or log_loss=0.7. Repeatable."
_RANGE = "The values to try, as in training.batch_size=16:64. One value fixes it. Repeatable."
# What an audit of a recording or a fine-tune takes to find its model and read its records.
_OF_RECORDS = {
    *("records.members", "records.non_members", "records.site", "records.accuracy", "model.base"),
    *("data.label", "data.inputs", "data.client_column", "data.group_column"),
}
_EVERY = *flags.FEDERATION, *flags.OWN_RECORDS, *flags.OWN_FILES


@app.command()
@takes(
    argument("--limit FIGURE=LIMIT", _LIMIT, list[str], default=REQUIRED, name="limits"),
    argument("--trials N", "How many trainings to try.", int, default=12),
    argument("--metric NAME", "The quality to make as good as can be.", shown="the task's main"),
    argument("--range KEY=LOW:HIGH", _RANGE, list[str], name="ranges"),
    argument("--vouch FACT", "State what only you know, as for an audit. Repeatable.", list[str]),
    argument("--out DIR", "The search's folder.", Path, shown="under runs/searches"),
    *flags.MOVED,
    *(each for each in _EVERY if each.key in _OF_RECORDS),
)
def protect(invoke: Invocation, run: Annotated[str | None, _RUN] = None) -> None:
    """Search for the best training within limits, and confirm it. Run it again to resume."""
    from cia_cli.display import protect as display
    from cia_cli.verdict.limits import parse_limits
    from cia_cli.workflows.protect.search import protect

    limits = parse_limits(invoke.arguments["limits"])
    ranges = dict(map(_range, invoke.arguments["ranges"] or ()))
    shown = display.protect_summary, display.live_trials, display.latest_trial
    if invoke(protect, *shown, limits=limits, ranges=ranges).chosen is None:
        raise typer.Exit(GateError.exit_code)


def _range(given: str) -> tuple[str, tuple[float, float]]:
    key, _, values = given.partition("=")
    low, _, high = values.partition(":")
    try:
        return key.strip(), (float(low), float(high or low))
    except ValueError as error:
        cause = f"--range '{given}' gives no numbers."
        raise InputError(cause, "Write it as --range training.batch_size=16:64.") from error
