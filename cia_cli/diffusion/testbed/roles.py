"""Deals the testbed's pictures into roles."""

from pydantic import Field

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.base.settings import Options

_MOST_FOR_AUTOENCODER, _FEWEST_FOR_AUTOENCODER = 128, 16


class TestbedOptions(Options):
    """`--set testbed.KEY=VALUE`."""

    members: int = Field(64, ge=4, le=2000, description="half calibrate, half are evaluated")
    calibration_non_members: int = Field(140, ge=2, le=600)
    steps: int = Field(1500, ge=10, description="the denoiser's; fewer memorise less")
    autoencoder_steps: int = Field(1000, ge=10)
    fine_tune: bool = Field(False, description="the steps train a base, on the other pictures")
    epochs: int = Field(20, ge=1, description="of that fine-tuning")


def deal(count: int, options: TestbedOptions, seed: int) -> dict[str, list[int]]:
    """The rows of each role. All are drawn alike, so only training tells them apart."""
    half = options.members // 2
    sizes = {
        "calibration/members": options.members - half,
        "evaluation/members": half,
        "calibration/non-members": options.calibration_non_members,
        "evaluation/non-members": half,
    }
    needed = sum(sizes.values()) + _FEWEST_FOR_AUTOENCODER
    if count < needed:
        raise InputError(
            f"The testbed needs {needed:,} different pictures, and there are {count:,}.",
            "Give more with --images, or lower --set testbed.members and "
            "--set testbed.calibration_non_members.",
        )
    order = derive_rng(seed, "testbed roles").permutation(count).tolist()
    roles = {}
    for role, size in (sizes | {"autoencoder": _MOST_FOR_AUTOENCODER, "unused": count}).items():
        roles[role], order = order[:size], order[size:]
    return roles
