"""`cia fl`: simulated federations."""

import typer

from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import Invocation, takes

app = typer.Typer(help="Simulate federated learning.", no_args_is_help=True)


@app.command()
@takes(*flags.FEDERATION)
def train(invoke: Invocation, profile: flags.Profile = None) -> None:
    """Train a federation and store it as a run."""
    from cia_cli.display.training import latest_round, live_rounds, training_summary
    from cia_cli.workflows.train import train

    invoke(train, training_summary, live_rounds, latest_round)
