"""`cia attack`: attacks on a federated run."""

from dataclasses import replace
from pathlib import Path

import typer

from cia_cli.commands import training_flags as flags
from cia_cli.commands.invocation import REQUIRED, Invocation, argument, takes
from cia_cli.display.console import line, tell

app = typer.Typer(help="Attack a federated run.", no_args_is_help=True)

_MEMBERSHIP_HELP = "The membership attack: prediction, grad, loss, oracle or another plugin."
_CURVE_HELP = "Also give the accuracy after each round."
_NO_EFFECT = "Accepted as on the other attacks. It changes no figure here."

RUN = argument("--run DIR", "The run.", Path, shown="the newest complete run")
RUN_OR_NEW = replace(RUN, shown="train a new one")
METHOD = argument("--method NAME", "The attack.", default=REQUIRED)
WORDS = replace(METHOD, default="embedding-words")
CLASSIFIER = replace(METHOD, default="property-classifier")
SOURCE = argument("--sia NAME", "The source attack.", default="loss")
RANKER = argument("--method NAME", "The membership attack that ranks.", shown="each adversary's")
FPR = argument(
    "--fpr RATE",
    "The false-positive rate to set the threshold at. Repeat it for several.",
    list[float],
    shown="the attack's own decision, or 0.1",
)
PRIOR = argument(
    "--prior SHARE", "Restate the figures for this share of members among candidates.", float
)
ROUND = argument("--round", "The last round that the source attack sees.", int, shown="all")
SCORES = argument("--scores FILE.csv", "Write a row for each evaluated record.", Path)
SAVE = argument("--save DIR", "A new folder for the guesses, beside the originals.", Path)
PROFILE = argument("--profile NAME|PATH", "Settings to start from.", shown="the command's name")
COLUMN = argument("--column NAME", "An input column, or the label.", default=REQUIRED)
CURVE = argument("--curve/--no-curve", _CURVE_HELP, bool, default=True)
UNUSED = replace(FPR, help=_NO_EFFECT, shown=None), replace(PRIOR, help=_NO_EFFECT)
MEMBERSHIP = argument("--mia NAME", _MEMBERSHIP_HELP, default=REQUIRED)
JOINING = argument("--method NAME", "How the two are joined.", default="sequential")
CONTROL = argument("--control", "Train again with a target that never has it.", bool)
TSNE = argument("--tsne", "Also map each layer's features.", bool)


@app.command()
@takes(replace(METHOD, help=_MEMBERSHIP_HELP), RUN, FPR, PRIOR, SCORES, *flags.MOVED)
def mia(invoke: Invocation) -> None:
    """Membership: was a record used in training?"""
    from cia_cli.display.attacks import live_tables, membership_tables
    from cia_cli.workflows.attack import attack_mia

    invoke(attack_mia, membership_tables, live_tables)


@app.command()
@takes(replace(SOURCE, spelling="--method NAME"), RUN, ROUND, CURVE, *UNUSED, SCORES, *flags.MOVED)
def sia(invoke: Invocation) -> None:
    """Source: which client holds a record that is known to be a member?"""
    from cia_cli.display.attacks import live_tables, source_tables
    from cia_cli.kinds.membership import checked_rates
    from cia_cli.workflows.attack import attack_sia

    fpr, prior = invoke.arguments["fpr"], invoke.arguments["prior"]
    if checked_rates(fpr or (), prior) or prior:
        tell(line("Only members are scored here. --fpr and --prior act on `attack chain`.", "dim"))
    invoke(attack_sia, source_tables, live_tables, fpr=None, prior=None)


@app.command()
@takes(MEMBERSHIP, SOURCE, JOINING, RUN, FPR, PRIOR, ROUND, SCORES, *flags.MOVED)
def chain(invoke: Invocation) -> None:
    """Both: find the members, then name the client of each."""
    from cia_cli.display.attacks import chain_tables, live_tables
    from cia_cli.workflows.attack import attack_chain

    invoke(attack_chain, chain_tables, live_tables)


@app.command()
@takes(COLUMN, RANKER, RUN, SAVE, *flags.MOVED)
def attribute(invoke: Invocation) -> None:
    """What is a member's hidden value, given the rest of its row?"""
    from cia_cli.display.attacks import recovery_tables
    from cia_cli.workflows.recover import attack_attribute

    invoke(attack_attribute, recovery_tables)


@app.command()
@takes(RANKER, RUN, *flags.MOVED)
def secrets(invoke: Invocation) -> None:
    """Can the secrets that were planted in a language model be extracted?"""
    from cia_cli.display.attacks import recovery_tables
    from cia_cli.workflows.recover import attack_secrets

    invoke(attack_secrets, recovery_tables)


@app.command()
@takes(RUN, *flags.MOVED)
def extract(invoke: Invocation) -> None:
    """How much of its training text does a language model repeat?"""
    from cia_cli.display.attacks import recovery_tables
    from cia_cli.workflows.recover import attack_extract

    invoke(attack_extract, recovery_tables)


@app.command()
@takes(
    replace(METHOD, help="inversion, inversion-aggregate, malicious-server.", default="inversion"),
    RUN,
    argument("--client NAME", "Whose records.", shown="the first"),
    argument("--round", "The update's round.", int, shown="the first"),
    SAVE,
    *flags.MOVED,
)
def reconstruct(invoke: Invocation) -> None:
    """Which pictures or rows can be read back out of an update?"""
    from cia_cli.display.attacks import recovery_tables
    from cia_cli.workflows.recover import attack_reconstruct

    invoke(attack_reconstruct, recovery_tables)


@app.command()
@takes(METHOD, RUN, *flags.MOVED)
def custom(invoke: Invocation) -> None:
    """An attack of a kind that a plugin brings."""
    from cia_cli.display.attacks import custom_tables, live_tables
    from cia_cli.workflows.attack import attack_custom

    invoke(attack_custom, custom_tables, live_tables)


@app.command()
@takes(RUN_OR_NEW, WORDS, PRIOR, SCORES, PROFILE, *flags.TRAINING)
def embedding(invoke: Invocation) -> None:
    """Which texts were in the other participants' batches?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_embedding

    invoke(attack_embedding, display.embedding_tables, display.by_round, display.latest_round)


@app.command("property")
@takes(RUN_OR_NEW, CLASSIFIER, CONTROL, TSNE, PROFILE, *flags.SCENARIO, *flags.TRAINING)
def property_(invoke: Invocation) -> None:
    """Did another participant's records have a property, and when?"""
    from cia_cli.display import participant as display
    from cia_cli.workflows.participant import attack_property

    invoke(attack_property, display.property_tables, display.by_epoch, display.latest_epoch)
