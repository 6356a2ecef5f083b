"""`cia fl`: simulated federations."""

import typer

from cia_cli.commands import training_flags as flags
from cia_cli.commands.shared import Json, Plugin, Set, Trust, emit
from cia_cli.display.live import watch

app = typer.Typer(help="Simulate federated learning.", no_args_is_help=True)


@app.command()
def train(
    context: typer.Context,
    profile: flags.Profile = None,
    data: flags.Data = None,
    label: flags.Label = None,
    inputs: flags.Inputs = None,
    client_column: flags.ClientColumn = None,
    group_column: flags.GroupColumn = None,
    model: flags.Model = None,
    preprocess: flags.Preprocess = None,
    has: flags.Property = None,
    protocol: flags.Protocol = None,
    clients: flags.Clients = None,
    alpha: flags.Alpha = None,
    rounds: flags.Rounds = None,
    local_epochs: flags.LocalEpochs = None,
    batch_size: flags.BatchSize = None,
    defence: flags.Defence = None,
    seed: flags.Seed = None,
    out: flags.Out = None,
    resume: flags.Resume = False,
    trust: Trust = False,
    plugin: Plugin = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Train a federation and store it as a run."""
    from cia_cli.display.training import latest_round, live_rounds, training_summary
    from cia_cli.workflows.train import train

    settings = flags.as_settings(context.params)
    with watch(live_rounds, latest_round) as progress:
        document = train(
            profile, settings=settings, out=out, resume=resume, trust=trust, progress=progress
        )
    emit(document, as_json, training_summary)
