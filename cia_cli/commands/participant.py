"""`cia attack embedding` and `cia attack property`: what a participant learns about the others."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.commands import training_flags as flags
from cia_cli.commands.shared import Json, Plugin, Prior, Scores, Set, Trust, emit
from cia_cli.display.live import watch

app = typer.Typer()

Run = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run.", show_default="train a new one")
]
Method = Annotated[str, typer.Option(metavar="NAME", help="The attack.")]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|PATH", help="Settings to start from.", show_default="the command's name"
    ),
]


@app.command()
def embedding(
    context: typer.Context,
    run: Run = None,
    method: Method = "embedding-words",
    prior: Prior = None,
    scores: Scores = None,
    profile: Profile = None,
    data: flags.Data = None,
    label: flags.Label = None,
    inputs: flags.Inputs = None,
    model: flags.Model = None,
    preprocess: flags.Preprocess = None,
    protocol: flags.Protocol = None,
    clients: flags.Clients = None,
    rounds: flags.Rounds = None,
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
    """Which texts were in the other participants' batches?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_embedding

    with watch(display.live_table, display.latest) as progress:
        document = attack_embedding(
            method,
            run=run,
            profile=profile,
            settings=flags.as_settings(context.params),
            out=out,
            resume=resume,
            prior=prior,
            scores=scores,
            trust=trust,
            progress=progress,
        )
    emit(document, as_json, display.embedding_tables)


@app.command("property")
def property_(
    context: typer.Context,
    has: flags.Property = None,
    run: Run = None,
    method: Method = "property-classifier",
    fraction: flags.Fraction = None,
    present: flags.Present = None,
    active: flags.Active = None,
    shuffle: flags.Shuffle = False,
    control: Annotated[
        bool, typer.Option("--control", help="Train again with a target that never has it.")
    ] = False,
    tsne: Annotated[bool, typer.Option("--tsne", help="Also map each layer's features.")] = False,
    profile: Profile = None,
    data: flags.Data = None,
    label: flags.Label = None,
    inputs: flags.Inputs = None,
    model: flags.Model = None,
    preprocess: flags.Preprocess = None,
    protocol: flags.Protocol = None,
    clients: flags.Clients = None,
    rounds: flags.Rounds = None,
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
    """Did another participant's records have a property, and when?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_property

    with watch(display.live_table, display.latest) as progress:
        document = attack_property(
            method,
            run=run,
            profile=profile,
            settings=flags.as_settings(context.params),
            out=out,
            resume=resume,
            control=control,
            tsne=tsne,
            trust=trust,
            progress=progress,
        )
    emit(document, as_json, display.property_tables)
