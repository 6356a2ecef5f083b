"""The options of the commands that train, and the settings that they stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

_DATA = "digits, cifar10, cifar100, mnist, fashion-mnist or Parquet."

Profile = Annotated[
    str | None, Option(metavar="NAME|PATH", help="Settings to start from.", show_default="digits")
]
Data = Annotated[str | None, Option(metavar="NAME|PATH", help=_DATA)]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The column of classes.")]
ClientColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="Make one client of each value.")
]
Model = Annotated[str | None, Option(metavar="NAME", help="cnn, mlp or auto.")]
Clients = Annotated[int | None, Option(help="The number of clients.")]
Alpha = Annotated[float | None, Option(help="Dirichlet alpha. Lower skews the labels more.")]
Rounds = Annotated[int | None, Option(help="The number of rounds.")]
LocalEpochs = Annotated[int | None, Option(help="A client's epochs in a round.")]
Defence = Annotated[
    list[str] | None, Option(metavar="NAME", help="Train with a defence. Repeat it for several.")
]
Seed = Annotated[int | None, Option(help="Decides the split and the training.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run folder.")]
Resume = Annotated[bool, Option("--resume", help="Go on with --out, or the newest unfinished run.")]

_KEYS = {
    "data": "data.source",
    "label": "data.label",
    "client_column": "data.client_column",
    "model": "model.name",
    "clients": "federation.clients",
    "alpha": "federation.alpha",
    "rounds": "federation.rounds",
    "local_epochs": "training.local_epochs",
    "seed": "seed",
}


def as_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted settings of a command's parameters. A flag overrides `--set`."""
    from cia_cli.settings import parse_assignments

    flags = {key: given[name] for name, key in _KEYS.items() if given.get(name) is not None}
    if "data.client_column" in flags:
        flags["federation.partition"] = "column"
    defences: dict[str, Any] = {f"defence.{name}": {} for name in given.get("defence") or ()}
    return defences | parse_assignments(given["assignments"] or ()) | flags
