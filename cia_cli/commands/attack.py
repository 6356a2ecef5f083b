"""`cia attack`: attacks on a federated run."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import Invocation, takes
from cia_cli.commands.shared import Prior, Scores
from cia_cli.display.console import show_note

app = typer.Typer(help="Attack a federated run.", no_args_is_help=True)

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
RunOrNew = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run.", show_default="train a new one")
]
Method = Annotated[str, typer.Option(metavar="NAME", help="The attack.")]
Ranker = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The membership attack that ranks.", show_default="each adversary's"
    ),
]
Save = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new folder for the guesses, beside the originals."),
]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|PATH", help="Settings to start from.", show_default="the command's name"
    ),
]


@app.command()
@takes(*flags.MOVED)
def mia(
    invoke: Invocation,
    method: Annotated[str, typer.Option(metavar="NAME", help=_MEMBERSHIP_HELP)],
    run: Run = None,
    fpr: Fpr = None,
    prior: Prior = None,
    scores: Scores = None,
) -> None:
    """Membership: was a record used in training?"""
    from cia_cli.display.attacks import live_tables, membership_tables
    from cia_cli.workflows.attack import attack_mia

    invoke(attack_mia, membership_tables, live_tables)


@app.command()
@takes(*flags.MOVED)
def sia(
    invoke: Invocation,
    method: Annotated[str, typer.Option(metavar="NAME", help=_SOURCE_HELP)] = "loss",
    run: Run = None,
    round: Round = None,
    curve: Annotated[bool, typer.Option(help="Also give the accuracy after each round.")] = True,
    fpr: Annotated[list[float] | None, typer.Option(metavar="RATE", help=_NO_EFFECT)] = None,
    prior: Annotated[float | None, typer.Option(metavar="SHARE", help=_NO_EFFECT)] = None,
    scores: Scores = None,
) -> None:
    """Source: which client holds a record that is known to be a member?"""
    from cia_cli.display.attacks import live_tables, source_tables
    from cia_cli.kinds.membership import checked_rates
    from cia_cli.workflows.attack import attack_sia

    if checked_rates(fpr or (), prior) or prior:
        show_note("Only members are scored here. --fpr and --prior act on `attack chain`.")
    invoke(attack_sia, source_tables, live_tables, fpr=None, prior=None)


@app.command()
@takes(*flags.MOVED)
def chain(
    invoke: Invocation,
    mia: Annotated[str, typer.Option(metavar="NAME", help=_MEMBERSHIP_HELP)],
    sia: Annotated[str, typer.Option(metavar="NAME", help=_SOURCE_HELP)] = "loss",
    method: Annotated[
        str, typer.Option(metavar="NAME", help="How the two are joined.")
    ] = "sequential",
    run: Run = None,
    fpr: Fpr = None,
    prior: Prior = None,
    round: Round = None,
    scores: Scores = None,
) -> None:
    """Both: find the members, then name the client of each."""
    from cia_cli.display.attacks import chain_tables, live_tables
    from cia_cli.workflows.attack import attack_chain

    invoke(attack_chain, chain_tables, live_tables)


@app.command()
@takes(*flags.MOVED)
def attribute(
    invoke: Invocation,
    column: Annotated[str, typer.Option(metavar="NAME", help="An input column, or the label.")],
    method: Ranker = None,
    run: Run = None,
    save: Save = None,
) -> None:
    """What is a member's hidden value, given the rest of its row?"""
    from cia_cli.display.recovery import recovery_tables
    from cia_cli.workflows.recover import attack_attribute

    invoke(attack_attribute, recovery_tables)


@app.command()
@takes(*flags.MOVED)
def secrets(invoke: Invocation, method: Ranker = None, run: Run = None) -> None:
    """Can the secrets that were planted in a language model be extracted?"""
    from cia_cli.display.recovery import recovery_tables
    from cia_cli.workflows.recover import attack_secrets

    invoke(attack_secrets, recovery_tables)


@app.command()
@takes(*flags.MOVED)
def reconstruct(
    invoke: Invocation,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="inversion, inversion-aggregate, malicious-server.")
    ] = "inversion",
    run: Run = None,
    client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose records.", show_default="the first")
    ] = None,
    round: Annotated[
        int | None, typer.Option("--round", help="The update's round.", show_default="the first")
    ] = None,
    save: Save = None,
) -> None:
    """Which pictures or rows can be read back out of an update?"""
    from cia_cli.display.recovery import recovery_tables
    from cia_cli.workflows.recover import attack_reconstruct

    invoke(attack_reconstruct, recovery_tables)


@app.command()
@takes(*flags.MOVED)
def custom(
    invoke: Invocation,
    method: Method,
    run: Run = None,
) -> None:
    """An attack of a kind that a plugin brings."""
    from cia_cli.display.attacks import custom_tables, live_tables
    from cia_cli.workflows.attack import attack_custom

    invoke(attack_custom, custom_tables, live_tables)


@app.command()
@takes(*flags.TRAINING)
def embedding(
    invoke: Invocation,
    run: RunOrNew = None,
    method: Method = "embedding-words",
    prior: Prior = None,
    scores: Scores = None,
    profile: Profile = None,
) -> None:
    """Which texts were in the other participants' batches?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_embedding

    invoke(attack_embedding, display.embedding_tables, display.live_table, display.latest)


@app.command("property")
@takes(flags.PROPERTY, *flags.SCENARIO, *flags.TRAINING)
def property_(
    invoke: Invocation,
    run: RunOrNew = None,
    method: Method = "property-classifier",
    control: Annotated[
        bool, typer.Option("--control", help="Train again with a target that never has it.")
    ] = False,
    tsne: Annotated[bool, typer.Option("--tsne", help="Also map each layer's features.")] = False,
    profile: Profile = None,
) -> None:
    """Did another participant's records have a property, and when?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_property

    invoke(attack_property, display.property_tables, display.live_table, display.latest)
