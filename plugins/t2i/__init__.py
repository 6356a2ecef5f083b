"""Registers the attacks on text-to-image models."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from cia_cli.plugin import Options, T2IAttack, hookimpl

_TI_GA_PAPER = (
    "Membership Inference Attack against Text-to-Image Model Based on Generating Adversarial "
    "Prompt Using Textual Inversion"
)


class TiGaOptions(Options):
    inversion_steps: int = Field(200, ge=1, le=100_000)
    learning_rate: float = Field(5e-3, gt=0, description="Adam's, in inversion")
    iterations: int = Field(3, ge=0, le=1000, description="i; 0 is inversion alone")
    candidates: int = Field(3, ge=1, le=1000, description="c: crossovers in an iteration")
    mutation: float = Field(0.5, ge=0, le=1, description="m: the share that is mutated")
    images: int = Field(4, ge=2, le=100, description="n: pictures for each candidate")
    sampling_steps: int = Field(10, ge=1, le=1000, description="DDIM steps for each picture")
    parents: int = Field(2, ge=2, description="how many of the best so far breed")
    setting: Literal["elitist", "paper"] = Field(
        "elitist", description="paper breeds from copies of the last iteration's best"
    )
    measure: Literal["cosine", "mse", "psnr", "ssim"] = "cosine"
    pairs: Literal["query", "generated"] = Field(
        "query", description="compare generations with the query, or with each other"
    )
    statistic: Literal["average", "over"] = "average"
    scope: Literal["total", "iter", "range"] = "total"


class PaperRuleOptions(Options):
    pictures: int = Field(10, ge=1, description="members, and non-members, that set thresholds")


class CaptionOptions(Options):
    features: Literal[
        "pixels", "embedding", "pixel-distance", "embedding-distance", "caption-distance", "all"
    ] = Field("embedding-distance", description="the last two need the clip embedder")
    sampling_steps: int = Field(10, ge=1, le=1000, description="DDIM steps")


class LossOptions(Options):
    timestep: int = Field(200, ge=0)
    noises: int = Field(4, ge=1, le=1000)


class PiaOptions(Options):
    timestep: int = Field(200, ge=1)
    norm: float = Field(4, ge=1)


class SecMiOptions(Options):
    strides: int = Field(10, ge=1, description="strides of DDIM inversion before the round trip")
    stride: int = Field(10, ge=1, description="timesteps in a stride")


class ClidOptions(Options):
    timestep: int = Field(450, ge=0)
    noises: int = Field(3, ge=1, le=1000)


@hookimpl
def register_attacks() -> Iterable[T2IAttack]:
    return [
        T2IAttack(
            name="ti-ga",
            version="1",
            summary="Learns a token for the picture, evolves it, and compares what it generates.",
            paper=_TI_GA_PAPER,
            code=f"{__name__}.ti_ga:attack",
            options=TiGaOptions,
            needs_text=True,
            needs_embedder=True,
            work=lambda o: {
                "invert": o.inversion_steps,
                "generate": (1 + o.iterations * o.candidates) * o.images * o.sampling_steps,
            },
        ),
        T2IAttack(
            name="paper-rule",
            version="1",
            summary="The ti-ga paper's own verdict: a member if any of four measures passes.",
            paper=_TI_GA_PAPER,
            code=f"{__name__}.paper_rule:attack",
            options=PaperRuleOptions,
            needs_text=True,
            builds_on=("ti-ga",),
            fit=f"{__name__}.paper_rule:fit",
            needs_members=True,
            decision=0,
        ),
        T2IAttack(
            name="caption",
            version="1",
            summary="Generates one picture from the caption, and compares it with the query.",
            paper="Wu et al., arXiv 2210.00968",
            code=f"{__name__}.caption:attack",
            options=CaptionOptions,
            needs_text=True,
            needs_embedder=True,
            captions="required",
            fit=f"{__name__}.classifier:fit",
            work=lambda o: {"generate": o.sampling_steps},
        ),
        T2IAttack(
            name="loss",
            version="1",
            summary="The denoising loss at one timestep.",
            paper="Matsumoto et al., arXiv 2302.03262",
            code=f"{__name__}.loss:attack",
            options=LossOptions,
            captions="optional",
            work=lambda o: {"denoise": o.noises},
        ),
        T2IAttack(
            name="pia",
            version="1",
            summary="The denoising error on the noise that the model itself sees in the picture.",
            paper="Kong et al., arXiv 2305.18355",
            code=f"{__name__}.pia:attack",
            options=PiaOptions,
            captions="optional",
            work=lambda o: {"denoise": 2},
        ),
        T2IAttack(
            name="secmi",
            version="1",
            summary="The error of one deterministic step up the noise schedule and back.",
            paper="Duan et al., arXiv 2302.01316",
            code=f"{__name__}.secmi:attack",
            options=SecMiOptions,
            captions="optional",
            work=lambda o: {"denoise": o.strides + 2},
        ),
        T2IAttack(
            name="clid",
            version="1",
            summary="How much the loss rises when the caption is cut short.",
            paper="Zhai et al., arXiv 2405.14800",
            code=f"{__name__}.clid:attack",
            options=ClidOptions,
            needs_text=True,
            captions="required",
            work=lambda o: {"denoise": 5 * o.noises},
        ),
        T2IAttack(
            name="combined",
            version="1",
            summary="A logistic regression over the other attacks' scores.",
            paper="After Dubinski et al., arXiv 2411.12858",
            code=f"{__name__}.combined:attack",
            builds_on=("ti-ga", "caption", "loss", "pia", "secmi", "clid"),
            fit=f"{__name__}.classifier:fit",
            needs_members=True,
        ),
    ]
