"""The families of text-to-image models: one file each, and those that plugins add."""

from pkgutil import resolve_name

from cia_cli.base.errors import refusing
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.families.ddpm import Ddpm
from cia_cli.diffusion.families.flux import Flux
from cia_cli.diffusion.families.qwen_image import QwenImage
from cia_cli.diffusion.families.stable_diffusion import StableDiffusion
from cia_cli.diffusion.families.stable_diffusion_3 import StableDiffusion3
from cia_cli.diffusion.families.stable_diffusion_xl import StableDiffusionXL
from cia_cli.schema.registry import installed

# XL's LoRAs have the marks of Stable Diffusion's too, so it comes first.
_BUILT_IN = (StableDiffusionXL, StableDiffusion, StableDiffusion3, Flux, QwenImage, Ddpm)


def families() -> list[type[Family]]:
    found: list[type[Family]] = [*_BUILT_IN]
    for given in installed().families:
        with refusing(f"Cannot load the family {given}", "Mend or remove its plugin.", Exception):
            kind = resolve_name(given) if isinstance(given, str) else given
            if not (issubclass(kind, Family) and kind.name and kind.pipelines):
                raise TypeError("it is no subclass of Family with a name and pipelines")
        found.append(kind)
    return found


def family_of(pipeline: str) -> type[Family]:
    """By the name of the pipeline's class."""
    known = families()
    for kind in known:
        if pipeline in kind.pipelines:
            return kind
    names = ", ".join(sorted(kind.name for kind in known))
    raise ValueError(f"it is a {pipeline}, and without a plugin the families are only {names}")
