"""The options that stand for settings, and those settings."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cia_cli.base.errors import InputError

_data = partial(Option, rich_help_panel="Data and model")
_training = partial(Option, rich_help_panel="Training")
_records = partial(Option, rich_help_panel="Your own records")

_DATA = "digits, cifar10, cifar100, mnist, fashion-mnist; CSV, Parquet, .npz, a folder; or code."
_MODEL = "auto, cnn, mlp, face-cnn, gru; a torchvision name; module:factory or path.py:factory."
_PROPERTY = "A column of true and false, or COLUMN=VALUE."

Data = Annotated[str | None, _data(metavar="NAME|PATH", help=_DATA)]
Label = Annotated[str | None, _data(metavar="COLUMN", help="The column of classes.")]
Inputs = Annotated[
    list[str] | None, _data("--input", metavar="COLUMN", help="Learn from this one. Repeatable.")
]
ClientColumn = Annotated[str | None, _data(metavar="COLUMN", help="Each record's client or site.")]
GroupColumn = Annotated[
    str | None,
    _data(metavar="COLUMN", help="Keep records with one value, such as a person's, together."),
]
Model = Annotated[str | None, _data(metavar="NAME|REF", help=_MODEL)]
Preprocess = Annotated[
    str | None, _data(metavar="REF", help="Your function from a record to the model's input.")
]

Profile = Annotated[
    str | None,
    _training(metavar="NAME|PATH", help="Settings to start from.", show_default="digits"),
]
Protocol = Annotated[str | None, _training(metavar="NAME", help="fedavg, or sgd: a batch a round.")]
Clients = Annotated[int | None, _training(metavar="N", help="The number of clients.")]
Alpha = Annotated[float | None, _training(metavar="A", help="Dirichlet alpha. Lower skews more.")]
Rounds = Annotated[int | None, _training(metavar="N", help="The number of rounds.")]
LocalEpochs = Annotated[int | None, _training(metavar="N", help="A client's epochs in a round.")]
BatchSize = Annotated[int | None, _training(metavar="N", help="The records in a batch.")]
Defence = Annotated[
    list[str] | None, _training(metavar="NAME", help="Train with a defence. Repeatable.")
]
Seed = Annotated[int | None, _training(metavar="N", help="Decides the split and the training.")]
Out = Annotated[Path | None, _training(metavar="DIR", help="The run folder.")]
Resume = Annotated[
    bool, _training("--resume", help="Go on with --out, or the newest unfinished run.")
]

Property = Annotated[str | None, Option("--property", metavar="COLUMN", help=_PROPERTY)]
Fraction = Annotated[
    float | None, Option(metavar="SHARE", help="Of a batch with the property, this much has it.")
]
Present = Annotated[
    list[str] | None, Option(metavar="FIRST-LAST", help="The rounds that have it. Repeatable.")
]
Active = Annotated[
    float | None, Option(metavar="WEIGHT", help="Steer the model to the property: 0 to 1.")
]
Shuffle = Annotated[bool, Option("--shuffle", help="A control: shuffle the property's column.")]

Weights = Annotated[
    Path | None, _records(metavar="FILE", help="Audit this safetensors file, with no run.")
]
Members = Annotated[str | None, _records(metavar="PATH", help="Records that trained the model.")]
NonMembers = Annotated[str | None, _records(metavar="PATH", help="Like ones that did not.")]
Site = Annotated[str | None, _records(metavar="NAME", help="The client that holds them all.")]
Accuracy = Annotated[
    float | None, _records(metavar="SHARE", help="What your own code gets on the non-members.")
]
Unknown = Annotated[
    str | None, _records("--records", metavar="PATH", help="Give p-values for these records.")
]
PValues = Annotated[
    Path | None,
    _records(metavar="FILE.csv", help="Where the p-values go.", show_default="RUN/p-values.csv"),
]

_KEYS = {
    "data": "data.source",
    "label": "data.label",
    "inputs": "data.inputs",
    "client_column": "data.client_column",
    "group_column": "data.group_column",
    "preprocess": "data.preprocess",
    "has": "data.property",
    "model": "model.name",
    "protocol": "federation.protocol",
    "clients": "federation.clients",
    "alpha": "federation.alpha",
    "rounds": "federation.rounds",
    "local_epochs": "training.local_epochs",
    "batch_size": "training.batch_size",
    "fraction": "scenario.fraction",
    "active": "scenario.active",
    "seed": "seed",
    "members": "records.members",
    "non_members": "records.non_members",
    "unknown": "records.unknown",
    "site": "records.site",
    "accuracy": "records.accuracy",
}


def as_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted settings of a command's parameters. A flag overrides `--set`."""
    from cia_cli.base.settings import parse_assignments

    flags = {
        key: given[name] for name, key in _KEYS.items() if given.get(name) not in (None, (), [])
    }
    if "data.client_column" in flags and not (given.get("run") or given.get("weights")):
        flags["federation.partition"] = "column"
    if given.get("shuffle"):
        flags["scenario.shuffle"] = True
    if given.get("present"):
        flags["scenario.present"] = list(map(_stretch, given["present"]))
    defences: dict[str, Any] = {f"defence.{name}": {} for name in given.get("defence") or ()}
    return defences | parse_assignments(given["assignments"] or ()) | flags


def _stretch(text: str) -> list[int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*[-:]\s*(\d+)\s*", text)):
        raise InputError(f"--present '{text}' is no stretch of rounds.", "Write it as 200-400.")
    return [int(match[1]), int(match[2])]
