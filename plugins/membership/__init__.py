"""Registers the membership attacks."""

from functools import partial

from pydantic import Field

from cia_cli.plugin import MembershipAttack, Options, hookimpl


class PredictionOptions(Options):
    hidden: int = Field(64, ge=1, description="units in the hidden layer of each class's MLP")
    steps: int = Field(1000, ge=1, description="Adam steps for each MLP, rounded up to epochs")
    examples: int = Field(10_000, ge=1, description="the most members taken from one shadow")


class GradOptions(Options):
    regularisation: float = Field(1, gt=0, description="the L2 penalty of the regression")


class LiraOptions(Options):
    pool_below: int = Field(32, ge=2, description="with fewer shadows, the variance is pooled")


class RmiaOptions(Options):
    a: float = Field(0.3, ge=0, le=1, description="stands in for models that trained on a record")
    population: int = Field(5000, ge=10, description="the attacker's records to compare with")


class MinKOptions(Options):
    share: float = Field(0.2, gt=0, le=1, description="of a text's tokens, the least likely")


@hookimpl
def register_attacks() -> list[MembershipAttack]:
    attack = partial(MembershipAttack, version="1")
    with_shadows = partial(attack, grants=("own_records", "training_recipe"), cost="high")
    with_members = partial(attack, grants=("known_members", "own_records"))
    on_tokens = partial(attack, labels="tokens")
    return [
        with_shadows(
            name="prediction",
            summary="Learns from shadow models how a member's softmax looks.",
            paper="Shokri et al., arXiv 1610.05820",
            code=f"{__name__}.prediction:score",
            options=PredictionOptions,
            decision=0.5,
        ),
        with_members(
            name="grad",
            summary="Learns from known members how large a member's gradients are.",
            paper="Nasr et al., arXiv 1812.00910",
            code=f"{__name__}.supervised:grad",
            options=GradOptions,
            decision=0,
            cost="high",
            reads="weights",
        ),
        attack(
            name="loss",
            summary="Takes a low loss for a member.",
            paper="Yeom et al., arXiv 1709.01604",
            code=f"{__name__}.loss:score",
            cost="low",
        ),
        with_shadows(
            name="lira",
            summary="Compares the model's confidence in a record with that of shadow models.",
            paper="Carlini et al., arXiv 2112.03570",
            code=f"{__name__}.references:lira",
            options=LiraOptions,
            carries_gate=True,
        ),
        with_shadows(
            name="rmia",
            summary="Ranks a record among others by its confidence relative to shadow models.",
            paper="Zarifzadeh et al., arXiv 2312.03262",
            code=f"{__name__}.references:rmia",
            options=RmiaOptions,
            carries_gate=True,
        ),
        with_members(
            name="outputs",
            version="2",
            summary="Learns from known members how the model's outputs on them look.",
            paper="Nasr et al., arXiv 1812.00910",
            code=f"{__name__}.supervised:outputs",
            cost="low",
            carries_gate=True,
        ),
        on_tokens(
            name="reference-ratio",
            summary="Compares a text's loss with its loss under the base model.",
            paper="Carlini et al., arXiv 2012.07805",
            code=f"{__name__}.tokens:reference_ratio",
            cost="low",
            carries_gate=True,
        ),
        on_tokens(
            name="min-k",
            summary="Min-K%++: a member's least likely tokens are not so unlikely.",
            paper="Zhang et al., arXiv 2404.02936",
            code=f"{__name__}.tokens:min_k",
            options=MinKOptions,
        ),
        on_tokens(
            name="windows",
            summary="Counts the stretches of a text that have gained on the base model.",
            paper="Chen et al., arXiv 2601.02751",
            code=f"{__name__}.tokens:windows",
        ),
        on_tokens(
            name="error-zone",
            summary="Sees whether the tokens that the model gets wrong have gained on its base.",
            paper="Ilić et al., arXiv 2601.12104",
            code=f"{__name__}.tokens:error_zone",
        ),
    ]
