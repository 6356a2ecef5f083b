"""`cia t2i`: membership of pictures in text-to-image models."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cia_cli.commands.invocation import REQUIRED, Flag, Invocation, argument, takes
from cia_cli.diffusion import DEFAULT_MODEL

app = typer.Typer(help="Ask whether pictures trained a text-to-image model.", no_args_is_help=True)

_MODEL = "A hub id, a diffusers folder or a .safetensors checkpoint."
_NON_MEMBERS = "Pictures from the same source that did not train the model."
_METHOD = "The attack. Default: the calibration's, weight-change with a base, or ti-ga."
_AT_LEAST_1 = partial(typer.Option, min=1)
_IMAGES = typer.Argument(metavar="IMAGE...", help="Files and folders.")

MODEL = argument("--model ID|PATH", f"{_MODEL} Default: the calibration's, or {DEFAULT_MODEL}")
OWN_MODEL = replace(MODEL, help=_MODEL, default=REQUIRED)
RELATED = (
    argument("--lora PATH", "A LoRA to put on it: a .safetensors file, or its folder.", Path),
    argument("--base ID|PATH", "What the fine-tuning started from. With --lora: the model."),
    argument("--shadow ID|PATH", "A model or LoRA tuned from the base on other pictures."),
)
MEMBERS = argument("--members DIR", "Pictures that trained the model.", Path)
KNOWN_MEMBERS = replace(MEMBERS, default=REQUIRED)
NON_MEMBERS = argument("--non-members DIR", _NON_MEMBERS, Path, default=REQUIRED)
SHADOW_PICTURES = argument(
    "--shadow-pictures N", "Train a shadow on so many of the non-members.", int, _AT_LEAST_1
)
CALIBRATION = argument(
    "--calibration DIR", "From `cia t2i calibrate`. Default: the newest that matches.", Path
)
METHODS = argument(
    "--method NAME", "An attack; repeat for more. Default: all.", list[str], name="methods"
)
FPR = argument("--fpr", "The share of non-members that may be called members.", float, default=0.05)
OUT = argument("--out DIR", "A new folder to write to.", Path)
SCORING = (
    argument("--embedder NAME", "clip, dinov2 or pixels. Default: the model folder's, or clip."),
    OUT,
    Flag("minutes", "--minutes M", "The most that ti-ga takes for a picture. Default: 10.", float),
)


@app.command()
@takes(
    MODEL,
    *RELATED,
    CALIBRATION,
    argument("--non-members DIR", f"{_NON_MEMBERS} Calibrates on them first.", Path),
    SHADOW_PICTURES,
    argument("--method NAME", _METHOD),
    FPR,
    argument("--caption TEXT", "The caption of every picture given."),
    *SCORING,
)
def infer(invoke: Invocation, images: Annotated[list[Path], _IMAGES]) -> None:
    """Give each picture, and the set, a p-value and a verdict."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.infer import infer

    invoke(infer, display.inference, display.preview_screen, display.preview_line)


@app.command()
@takes(OWN_MODEL, NON_MEMBERS, MEMBERS, *RELATED, SHADOW_PICTURES, METHODS, *SCORING)
def calibrate(invoke: Invocation) -> None:
    """Score known non-members, and members if you have any. Run it again to resume."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.calibrate import calibrate

    invoke(calibrate, display.calibration)


@app.command()
@takes(KNOWN_MEMBERS, NON_MEMBERS, CALIBRATION, MODEL, *RELATED, METHODS, FPR, *SCORING)
def evaluate(invoke: Invocation) -> None:
    """Compare the attacks on labelled pictures, beside a control that never sees the model."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.evaluate import evaluate

    invoke(evaluate, display.evaluation)


@app.command("testbed")
@takes(
    argument("--images DIR", "Pictures to use instead of the embedded.", Path),
    OUT,
    Flag("testbed.fine_tune", "--fine-tune", "Train a base, and tune it lightly.", bool),
    Flag("testbed.flow", "--flow", "Train a flow model, as Stable Diffusion 3 is.", bool),
)
def make_testbed(invoke: Invocation) -> None:
    """Train a small Stable Diffusion pipeline whose members are known."""
    from cia_cli.display import t2i as display
    from cia_cli.workflows.t2i.testbed import make_testbed

    invoke(make_testbed, display.testbed)
