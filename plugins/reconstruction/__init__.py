"""Registers the attacks that read records back out of an update."""

from typing import Any

from pydantic import Field

from cia_cli.plugin import Options, ReconstructionAttack, hookimpl


class InversionOptions(Options):
    iterations: int = Field(600, ge=1)
    whiten: bool = Field(True, description="false matches plain gradients")
    smoothness: float = Field(0.15, ge=0, description="the weight of a picture's total variation")
    most_records: int = Field(256, ge=1, description="a larger update is refused, to save time")


class ImprintOptions(Options):
    bins: int = Field(1024, ge=2, le=65_536, description="the rows of the layer that it adds")


@hookimpl
def register_attacks() -> list[ReconstructionAttack]:
    inversion: dict[str, Any] = {
        "version": "1",
        "paper": "After Geiping et al., arXiv 2003.14053",
        "code": f"{__name__}.inversion:attack",
        "options": InversionOptions,
    }
    return [
        ReconstructionAttack(
            name="inversion",
            summary="Changes guessed records until their gradient matches a client's update.",
            **inversion,
        ),
        ReconstructionAttack(
            name="inversion-aggregate",
            summary="As inversion, on the change of the global model.",
            view="aggregate",
            **inversion,
        ),
        ReconstructionAttack(
            name="malicious-server",
            version="1",
            summary="Sends a model with a layer that sorts the records into bins, and reads those.",
            paper="Fowl et al., arXiv 2110.13057",
            code=f"{__name__}.imprint:read",
            tamper=f"{__name__}.imprint:tamper",
            view="aggregate",
            options=ImprintOptions,
            least_psnr=30,
        ),
    ]
