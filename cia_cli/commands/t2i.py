"""`cia t2i`: membership of pictures in text-to-image models."""

from pathlib import Path
from typing import Annotated

import typer

from cia_cli.commands.invocation import Flag, Invocation, takes
from cia_cli.diffusion import DEFAULT_MODEL

app = typer.Typer(help="Ask whether pictures trained a text-to-image model.", no_args_is_help=True)

_MODEL = "A hub id, a diffusers folder or a .safetensors checkpoint."
_MEMBERS = "Pictures that trained the model."
_NON_MEMBERS = "Pictures from the same source that did not train the model."

Model = Annotated[
    str | None,
    typer.Option(
        metavar="ID|PATH", help=f"{_MODEL} Default: the calibration's, or {DEFAULT_MODEL}"
    ),
]
Lora = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="A LoRA to put on it: a .safetensors file, or its folder."),
]
Base = Annotated[
    str | None,
    typer.Option(
        metavar="ID|PATH", help="What the fine-tuning started from. With --lora: the model."
    ),
]
Shadow = Annotated[
    str | None,
    typer.Option(metavar="ID|PATH", help="A model or LoRA tuned from the base on other pictures."),
]
ShadowPictures = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Train a shadow on so many of the non-members."),
]
MINUTES = Flag(
    "minutes", "--minutes M", "The most that ti-ga takes for a picture. Default: 10.", float
)
Calibration = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="From `cia t2i calibrate`. Default: the newest that matches."),
]
Methods = Annotated[
    list[str] | None,
    typer.Option("--method", metavar="NAME", help="An attack; repeat for more. Default: all."),
]
Embedder = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="clip, dinov2 or pixels. Default: the model folder's, or clip."
    ),
]
Fpr = Annotated[float, typer.Option(help="The share of non-members that may be called members.")]
NonMembers = Annotated[Path, typer.Option(metavar="DIR", help=_NON_MEMBERS)]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder to write to.")]


@app.command()
@takes(MINUTES)
def infer(
    invoke: Invocation,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Files and folders.")],
    model: Model = None,
    lora: Lora = None,
    base: Base = None,
    shadow: Shadow = None,
    calibration: Calibration = None,
    non_members: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"{_NON_MEMBERS} Calibrates on them first.")
    ] = None,
    shadow_pictures: ShadowPictures = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The attack. Default: the calibration's, weight-change with a base, or ti-ga.",
        ),
    ] = None,
    fpr: Fpr = 0.05,
    embedder: Embedder = None,
    caption: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The caption of every picture given.")
    ] = None,
    out: Out = None,
) -> None:
    """Give each picture, and the set, a p-value and a verdict."""
    from cia_cli.display import t2i as display
    from cia_cli.display.t2i_live import preview_line, preview_screen
    from cia_cli.workflows.t2i.infer import infer

    invoke(infer, display.inference, preview_screen, preview_line)


@app.command()
@takes(MINUTES)
def calibrate(
    invoke: Invocation,
    model: Annotated[str, typer.Option(metavar="ID|PATH", help=_MODEL)],
    non_members: NonMembers,
    members: Annotated[Path | None, typer.Option(metavar="DIR", help=_MEMBERS)] = None,
    lora: Lora = None,
    base: Base = None,
    shadow: Shadow = None,
    shadow_pictures: ShadowPictures = None,
    methods: Methods = None,
    embedder: Embedder = None,
    out: Out = None,
) -> None:
    """Score known non-members, and members if you have any. Run it again to resume."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.calibrate import calibrate

    invoke(calibrate, display.calibration)


@app.command()
@takes(MINUTES)
def evaluate(
    invoke: Invocation,
    members: Annotated[Path, typer.Option(metavar="DIR", help=_MEMBERS)],
    non_members: NonMembers,
    calibration: Calibration = None,
    model: Model = None,
    lora: Lora = None,
    base: Base = None,
    shadow: Shadow = None,
    methods: Methods = None,
    fpr: Fpr = 0.05,
    embedder: Embedder = None,
    out: Out = None,
) -> None:
    """Compare the attacks on labelled pictures, beside a control that never sees the model."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.evaluate import evaluate

    invoke(evaluate, display.evaluation)


@app.command("testbed")
@takes(Flag("testbed.fine_tune", "--fine-tune", "Train a base, and tune it lightly.", bool))
def make_testbed(
    invoke: Invocation,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Pictures to use instead of the embedded.")
    ] = None,
    out: Out = None,
) -> None:
    """Train a small Stable Diffusion pipeline whose members are known."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.testbed import make_testbed

    invoke(make_testbed, display.testbed)
