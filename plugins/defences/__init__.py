"""Registers the defences."""

from functools import partial

from pydantic import Field, field_serializer

from cia_cli.plugin import Defence, Options, Search, hookimpl


class NoiseOptions(Options):
    clip: float = Field(1, gt=0, description="the longest update, as an L2 norm")
    noise: float = Field(0.001, ge=0, description="each weight's standard deviation, over clip")


class DpSgdOptions(Options):
    epsilon: float = Field(8, ge=0.05, description="the budget of the whole run")
    delta: float = Field(1e-5, gt=0, lt=1)
    clip: float = Field(1, gt=0, description="the longest gradient of one record")
    noise: float | None = Field(None, ge=0, description="a multiplier to use instead of epsilon")

    @field_serializer("epsilon")
    def _unless_overruled(self, epsilon: float) -> float | None:
        return epsilon if self.noise is None else None


class SparseOptions(Options):
    keep: float = Field(0.1, gt=0, le=1, description="the share of an update that is sent")


class QuantisationOptions(Options):
    bits: int = Field(8, ge=2, le=16, description="for each entry, with its sign")


class DropoutOptions(Options):
    rate: float = Field(0.5, ge=0, lt=1)


class WeightDecayOptions(Options):
    strength: float = Field(5e-3, ge=0)


@hookimpl
def register_defences() -> list[Defence]:
    defence = partial(Defence, version="1")
    noisy = partial(defence, marks=("noisy",))
    of_noise = partial(Search, "noise", strongest=0.5, weakest=0.001, others=(("clip", 0.1, 10),))
    return [
        noisy(
            name="client-noise",
            summary="Each client clips its update and adds Gaussian noise.",
            paper="Wei et al., arXiv 1911.00222",
            code=f"{__name__}.noise:ClientNoise",
            options=NoiseOptions,
            search=of_noise(),
        ),
        noisy(
            name="server-noise",
            summary="The server clips the updates that it sees, and adds noise to their mean.",
            paper="McMahan et al., arXiv 1710.06963",
            code=f"{__name__}.noise:ServerNoise",
            options=NoiseOptions,
            search=of_noise(against="participant"),
        ),
        noisy(
            name="dp-sgd",
            version="2",
            summary="Clients clip each record's gradient and add noise at every step.",
            paper="Abadi et al., arXiv 1607.00133",
            code=f"{__name__}.dp_sgd:DpSgd",
            options=DpSgdOptions,
            search=Search(
                "epsilon",
                strongest=0.5,
                weakest=500,
                others=(("clip", 0.3, 10),),
                overruling=("noise",),
            ),
        ),
        defence(
            name="top-k",
            summary="Each client sends only the largest entries of its update.",
            paper="Shokri and Shmatikov, CCS 2015",
            code=f"{__name__}.compression:TopK",
            marks=("sparse",),
            options=SparseOptions,
        ),
        defence(
            name="random-k",
            summary="Each client sends a random share of its update.",
            paper="Melis et al., arXiv 1805.04049",
            code=f"{__name__}.compression:RandomK",
            marks=("sparse",),
            options=SparseOptions,
        ),
        defence(
            name="quantisation",
            summary="Each client rounds its update at random to a few evenly spaced values.",
            paper="Alistarh et al., arXiv 1610.02132",
            code=f"{__name__}.compression:Quantisation",
            marks=("quantised",),
            options=QuantisationOptions,
        ),
        defence(
            name="secure-aggregation",
            summary="Modelled by withholding the single updates from attacks; no protocol is run.",
            paper="Bonawitz et al., CCS 2017",
            code=f"{__name__}.secure_aggregation:safeguard",
            view="aggregate",
        ),
        defence(
            name="dropout",
            summary="Clients train with dropout before every dense layer but a first one.",
            paper="Srivastava et al., JMLR 2014",
            code=f"{__name__}.regularisation:Dropout",
            options=DropoutOptions,
            search=Search("rate", strongest=0.8, weakest=0.1, against="model"),
        ),
        defence(
            name="weight-decay",
            summary="Clients train with an L2 penalty.",
            paper="Krogh and Hertz, NIPS 1991",
            code=f"{__name__}.regularisation:WeightDecay",
            options=WeightDecayOptions,
            search=Search("strength", strongest=0.3, weakest=1e-4, against="model"),
        ),
    ]
