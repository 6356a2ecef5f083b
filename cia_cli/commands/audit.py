"""The commands that train and audit: `cia audit`, `fl train`, `report`, `sweep` and the like."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cia_cli.base.errors import CiaError, DivergenceError, GateError
from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import REQUIRED, Invocation, argument, takes

app = typer.Typer()
fl = typer.Typer(help="Simulate federated learning.", no_args_is_help=True)

_PAGE = argument("--out FILE", "Where to write it.", Path, shown="RUN/report.html")
_PLOT = argument("--out FILE.png", "The plot.", Path, shown="runs/comparison.png")
_RUN = typer.Argument(help="The run to audit. Without it, one is trained.")
_RUNS = typer.Argument(metavar="RUN...", help="Two or more runs.")
_GATE = "Exit 3 unless the figure is shown to be within it, as in server.tpr=0.05."
_FLOOR = "Exit 3 unless the quality is shown to reach it, as in accuracy=0.8 or site.accuracy=0.7."
_VOUCH = (
    "State what only you know, to close an open premise: members, non-members, model, "
    "independence, privacy or no-base. Repeatable."
)


@fl.command()
@takes(flags.PROFILE, *flags.FEDERATION)
def train(invoke: Invocation) -> None:
    """Train a federation and store it as a run."""
    from cia_cli.display.training import latest_round, live_rounds, training_summary
    from cia_cli.workflows.train import train

    invoke(train, training_summary, live_rounds, latest_round)


@app.command()
@takes(
    argument("--only NAME", "Run only this attack. Repeatable.", list[str]),
    argument("--skip NAME", "Leave out this attack. Repeatable.", list[str]),
    argument("--quick", "The strongest attacks alone, on a sample of records.", bool),
    argument("--fail-above FIGURE=LIMIT", _GATE, list[str]),
    argument("--fail-below METRIC=LIMIT", _FLOOR, list[str]),
    argument("--vouch FACT", _VOUCH, list[str]),
    argument("--riskiest FILE.csv", "Write the members' rows, the most exposed first.", Path),
    *flags.OWN_FILES,
    flags.PROFILE,
    *flags.OWN_RECORDS,
    *flags.FEDERATION,
)
def audit(invoke: Invocation, run: Annotated[str | None, _RUN] = None) -> None:
    """Run every attack that applies, give a verdict and write a report."""
    from cia_cli.display import audit as display
    from cia_cli.verdict.limits import parse_limits
    from cia_cli.workflows.audit import audit

    limits = parse_limits(invoke.arguments["fail_above"] or ())
    floors = parse_limits(invoke.arguments["fail_below"] or (), "below")
    shown = display.audit_summary, display.live_audit, display.latest
    document = invoke(audit, *shown, fail_above=limits, fail_below=floors)
    if any(judgement.outcome != "within" for judgement in document.gate):
        raise typer.Exit(GateError.exit_code)
    if any(each.failed for each in document.skipped):
        raise typer.Exit(CiaError.exit_code)


@app.command()
@takes(_PAGE, flags.TRUST, settings=False)
def report(invoke: Invocation, run: Annotated[str, typer.Argument(help="The run.")]) -> None:
    """Write the HTML report of a run's latest audit."""
    from cia_cli.display import audit as display
    from cia_cli.workflows.report import report

    invoke(report, display.verdict, display.live_audit, display.latest)


@app.command()
@takes(
    argument("--profile NAME|PATH", "One with a sweep section.", default=REQUIRED),
    argument("--out DIR", "The sweep's folder.", Path, shown="runs/sweeps/PROFILE"),
    flags.SOURCE,
)
def sweep(invoke: Invocation) -> None:
    """Train and audit a grid of settings and seeds. Run it again to resume."""
    from cia_cli.display.comparison import latest_cell, live_cells, sweep_summary
    from cia_cli.workflows.sweep import sweep

    document = invoke(sweep, sweep_summary, live_cells, latest_cell)
    if not (audited := [cell.findings for cell in document.cells if cell.findings]):
        raise DivergenceError("Every run diverged.", "Lower training.learning_rate.")
    if any(each.failed for findings in audited for each in findings.skipped):
        raise typer.Exit(CiaError.exit_code)


@app.command()
@takes(_PLOT, flags.TRUST, settings=False)
def compare(invoke: Invocation, runs: Annotated[list[str], _RUNS]) -> None:
    """Put audits side by side: quality, leakage, and what differs between the runs."""
    from cia_cli.display import audit as display
    from cia_cli.display.comparison import comparison_tables
    from cia_cli.workflows.compare import compare

    invoke(compare, comparison_tables, display.live_audit, display.latest)


@app.command()
@takes(
    argument("--count N", "About half are to be trained on.", int, default=REQUIRED),
    argument("--out DIR", "A new folder.", Path, default=REQUIRED),
    argument("--data PATH", "Records like those of the training."),
    argument("--secret PATTERN", "In their place: 'My PIN is ######'."),
    argument("--label COLUMN", "The column of labels.", default="label"),
    argument("--seed N", "To repeat a draw.", int, partial(typer.Option, min=0)),
    settings=False,
)
def canaries(invoke: Invocation) -> None:
    """Write mislabelled records or secrets for your own training, to test what it keeps."""
    from cia_cli.display.comparison import canaries_summary
    from cia_cli.workflows.canaries import canaries

    invoke(partial(canaries, data=None), canaries_summary)
