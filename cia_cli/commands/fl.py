"""`cia fl`: simulated federations."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.commands.shared import Json, Set, emit
from cia_cli.display.live import watch
from cia_cli.display.training import latest_round, live_rounds, training_summary
from cia_cli.settings import parse_assignments

app = typer.Typer(help="Simulate federated learning.", no_args_is_help=True)


@app.command()
def train(
    profile: Annotated[
        str | None,
        typer.Option(metavar="NAME|PATH", help="Settings to start from.", show_default="digits"),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|PATH", help="digits, cifar10, cifar100, mnist, fashion-mnist or Parquet."
        ),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of classes.")
    ] = None,
    client_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Make one client of each value.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="cnn, mlp or auto.")] = None,
    clients: Annotated[int | None, typer.Option(help="The number of clients.")] = None,
    alpha: Annotated[
        float | None, typer.Option(help="Dirichlet alpha. Lower skews the labels more.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(help="The number of rounds.")] = None,
    local_epochs: Annotated[int | None, typer.Option(help="A client's epochs in a round.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the split and the training.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with --out, or the newest unfinished run.")
    ] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Train a federation with FedAvg, and store it as a run."""
    from cia_cli.federation.train import train

    flags = {
        "data.source": data,
        "data.label": label,
        "data.client_column": client_column,
        "federation.partition": None if client_column is None else "column",
        "model.name": model,
        "federation.clients": clients,
        "federation.alpha": alpha,
        "federation.rounds": rounds,
        "training.local_epochs": local_epochs,
        "seed": seed,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    settings = parse_assignments(assignments or []) | given
    with watch(live_rounds, latest_round) as progress:
        document = train(profile, settings=settings, out=out, resume=resume, progress=progress)
    emit(document, as_json, training_summary)
