"""`cia attack`: attacks on a federated run."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.base.progress import Note
from cia_cli.commands import participant
from cia_cli.commands import training_flags as flags
from cia_cli.commands.shared import Json, Plugin, Prior, Scores, Set, Trust, emit
from cia_cli.display.live import watch

app = typer.Typer(help="Attack a federated run.", no_args_is_help=True)
app.add_typer(participant.app)

_MEMBERSHIP_HELP = "The membership attack: prediction, grad, loss, oracle or another plugin."
_SOURCE_HELP = "The source attack."
_NO_EFFECT = "Accepted as on the other attacks. It changes no figure here."

Run = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run.", show_default="the newest complete run"),
]
Fpr = Annotated[
    list[float] | None,
    typer.Option(
        metavar="RATE",
        help="The false-positive rate to set the threshold at. Repeat it for several.",
        show_default="the attack's own decision, or 0.1",
    ),
]
Round = Annotated[
    int | None,
    typer.Option("--round", help="The last round that the source attack sees.", show_default="all"),
]
Data = Annotated[
    str | None, typer.Option(metavar="PATH", help="Where the run's data is, if it has moved.")
]
Model = Annotated[str | None, typer.Option(metavar="REF", help="The run's model, named again.")]
Preprocess = Annotated[
    str | None, typer.Option(metavar="REF", help="The run's preprocessing, named again.")
]


@app.command()
def mia(
    context: typer.Context,
    method: Annotated[str, typer.Option(metavar="NAME", help=_MEMBERSHIP_HELP)],
    run: Run = None,
    fpr: Fpr = None,
    prior: Prior = None,
    scores: Scores = None,
    data: Data = None,
    model: Model = None,
    preprocess: Preprocess = None,
    trust: Trust = False,
    plugin: Plugin = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Membership: was a record used in training?"""
    from cia_cli.display.attacks import live_tables, membership_tables
    from cia_cli.workflows.attack import attack_mia

    with watch(live_tables) as progress:
        document = attack_mia(
            method,
            run=run,
            fpr=fpr or (),
            prior=prior,
            scores=scores,
            settings=flags.as_settings(context.params),
            trust=trust,
            progress=progress,
        )
    emit(document, as_json, membership_tables)


@app.command()
def sia(
    context: typer.Context,
    method: Annotated[str, typer.Option(metavar="NAME", help=_SOURCE_HELP)] = "loss",
    run: Run = None,
    last_round: Round = None,
    curve: Annotated[bool, typer.Option(help="Also give the accuracy after each round.")] = True,
    fpr: Annotated[list[float] | None, typer.Option(metavar="RATE", help=_NO_EFFECT)] = None,
    prior: Annotated[float | None, typer.Option(metavar="SHARE", help=_NO_EFFECT)] = None,
    scores: Scores = None,
    data: Data = None,
    model: Model = None,
    preprocess: Preprocess = None,
    trust: Trust = False,
    plugin: Plugin = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Source: which client holds a record that is known to be a member?"""
    from cia_cli.display.attacks import live_tables, source_tables
    from cia_cli.evaluation.kinds.membership import checked_rates
    from cia_cli.workflows.attack import attack_sia

    with watch(live_tables) as progress:
        if checked_rates(fpr or (), prior) or prior:
            progress(Note("Only members are scored here. --fpr and --prior act on `attack chain`."))
        document = attack_sia(
            method,
            run=run,
            round=last_round,
            curve=curve,
            scores=scores,
            settings=flags.as_settings(context.params),
            trust=trust,
            progress=progress,
        )
    emit(document, as_json, source_tables)


@app.command()
def chain(
    context: typer.Context,
    mia: Annotated[str, typer.Option(metavar="NAME", help=_MEMBERSHIP_HELP)],
    sia: Annotated[str, typer.Option(metavar="NAME", help=_SOURCE_HELP)] = "loss",
    method: Annotated[
        str, typer.Option(metavar="NAME", help="How the two are joined.")
    ] = "sequential",
    run: Run = None,
    fpr: Fpr = None,
    prior: Prior = None,
    last_round: Round = None,
    scores: Scores = None,
    data: Data = None,
    model: Model = None,
    preprocess: Preprocess = None,
    trust: Trust = False,
    plugin: Plugin = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Both: find the members, then name the client of each."""
    from cia_cli.display.attacks import chain_tables, live_tables
    from cia_cli.workflows.attack import attack_chain

    with watch(live_tables) as progress:
        document = attack_chain(
            mia,
            sia,
            method=method,
            run=run,
            fpr=fpr or (),
            prior=prior,
            round=last_round,
            scores=scores,
            settings=flags.as_settings(context.params),
            trust=trust,
            progress=progress,
        )
    emit(document, as_json, chain_tables)
