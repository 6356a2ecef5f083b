"""`cia audit`, `cia report` and `cia sweep`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cia_cli.base.errors import CiaError, DivergenceError, GateError
from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import Invocation, takes
from cia_cli.commands.shared import Json

if TYPE_CHECKING:
    from cia_cli.schema.documents.audit import Findings

app = typer.Typer()


@app.command()
@takes(*flags.OWN_RECORDS, *flags.FEDERATION)
def audit(
    invoke: Invocation,
    run: Annotated[
        str | None, typer.Argument(help="The run to audit. Without it, one is trained.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this attack. Repeatable.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out this attack. Repeatable.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="The strongest attacks alone, on a sample of records.")
    ] = False,
    fail_above: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIGURE=LIMIT",
            help="Exit 3 unless the figure is shown to be within it, as in server.tpr=0.05.",
        ),
    ] = None,
    vouch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FACT",
            help="State what only you know, to close an open premise: members, non-members, model, "
            "independence, privacy or no-base. Repeatable.",
        ),
    ] = None,
    weights: flags.Weights = None,
    predictions: flags.Predictions = None,
    scores: flags.PValues = None,
    profile: flags.Profile = None,
) -> None:
    """Run every attack that applies, give a verdict and write a report."""
    from cia_cli.display import audit as display
    from cia_cli.verdict.limits import parse_limits
    from cia_cli.workflows.audit import audit

    shown = display.audit_summary, display.live_audit, display.latest
    document = invoke(audit, *shown, fail_above=parse_limits(fail_above or ()))
    if any(judgement.outcome != "within" for judgement in document.gate):
        raise typer.Exit(GateError.exit_code)
    _exit_if_an_attack_failed([document])


@app.command()
def report(
    run: Annotated[str, typer.Argument(help="The run.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write it.", show_default="RUN/report.html"),
    ] = None,
    trust: Annotated[bool, typer.Option("--trust", help=flags.TRUST.help)] = False,
    as_json: Json = False,
) -> None:
    """Write the HTML report of a run's latest audit."""
    from cia_cli.display import audit as display
    from cia_cli.workflows.report import report

    invoke = Invocation({"run": run, "out": out, "trust": trust}, as_json)
    invoke(report, display.verdict, display.live_audit, display.latest)


@app.command()
@takes(flags.SOURCE)
def sweep(
    invoke: Invocation,
    profile: Annotated[str, typer.Option(metavar="NAME|PATH", help="One with a sweep section.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The sweep's folder.", show_default="runs/sweeps/PROFILE"),
    ] = None,
) -> None:
    """Train and audit a grid of settings and seeds. Run it again to resume."""
    from cia_cli.display.sweep import latest_cell, live_cells, sweep_summary
    from cia_cli.workflows.sweep import sweep

    document = invoke(sweep, sweep_summary, live_cells, latest_cell)
    if not any(cell.findings for cell in document.cells):
        raise DivergenceError("Every run diverged.", "Lower training.learning_rate.")
    _exit_if_an_attack_failed(cell.findings for cell in document.cells if cell.findings)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Two or more runs.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="The plot.", show_default="runs/comparison.png"),
    ] = None,
    trust: Annotated[bool, typer.Option("--trust", help=flags.TRUST.help)] = False,
    as_json: Json = False,
) -> None:
    """Put audits side by side: quality, leakage, and what differs between the runs."""
    from cia_cli.display import audit as display
    from cia_cli.display.comparison import comparison_tables
    from cia_cli.workflows.compare import compare

    invoke = Invocation({"runs": runs, "out": out, "trust": trust}, as_json)
    invoke(compare, comparison_tables, display.live_audit, display.latest)


@app.command()
def canaries(
    count: Annotated[int, typer.Option(metavar="N", help="About half are to be trained on.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Records like those of the training.")
    ] = None,
    secret: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="In their place: 'My PIN is ######'.")
    ] = None,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column of labels.")] = "label",
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="To repeat a draw.")] = None,
    as_json: Json = False,
) -> None:
    """Write mislabelled records or secrets for your own training, to test what it keeps."""
    from cia_cli.display.comparison import canaries_summary
    from cia_cli.workflows.canaries import canaries

    given = {"count": count, "out": out, "label": label, "secret": secret, "seed": seed}
    Invocation(given, as_json)(partial(canaries, data), canaries_summary)


def _exit_if_an_attack_failed(results: Iterable["Findings"]) -> None:
    if any(each.failed for findings in results for each in findings.skipped):
        raise typer.Exit(CiaError.exit_code)
